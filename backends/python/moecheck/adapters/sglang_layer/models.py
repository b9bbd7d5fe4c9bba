"""The model that a server would be serving. SGLang picks its runner by the model's architecture."""

import json
import os
from pathlib import Path
from typing import Any

from moecheck.adapters.sglang_layer.spec import Spec

VARIABLE = "MOECHECK_SGLANG_MODEL"

_MLA = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
# With what each config class has no default for. None of it reaches the MoE layer.
_CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3MoeForCausalLM": {"model_type": "qwen3_moe"},
    "DeepseekV3ForCausalLM": {"model_type": "deepseek_v3"},
    "DeepseekV4ForCausalLM": {
        "model_type": "deepseek_v4",
        "sliding_window": 128,
        "head_dim": 512,
        "index_head_dim": 128,
        "index_topk": 512,
        "compress_ratios": [0, 4],
        "num_hidden_layers": 2,
    },
    "Glm4MoeForCausalLM": {"model_type": "glm4_moe"},
    "GptOssForCausalLM": {"model_type": "gpt_oss"},
    "KimiK3ForConditionalGeneration": {"model_type": "kimi_k3", "text_config": _MLA},
    "Llama4ForCausalLM": {"model_type": "llama4_text"},
    "LongcatFlashForCausalLM": {"model_type": "longcat_flash"},
    "MixtralForCausalLM": {"model_type": "mixtral"},
    "NemotronHForCausalLM": {"model_type": "nemotron_h"},
    "OlmoeForCausalLM": {"model_type": "olmoe"},
}
PLAIN = "Qwen3MoeForCausalLM"
# By experts, top_k and hidden.
_BY_SIZE = {
    (8, 2, 4096): "MixtralForCausalLM",
    (64, 8, 2048): "OlmoeForCausalLM",
    (160, 8, 5120): "Glm4MoeForCausalLM",
    (256, 8, 7168): "DeepseekV3ForCausalLM",
    (384, 8, 7168): "DeepseekV3ForCausalLM",
}


def model_of(spec: Spec) -> str:
    """The path that the user gave, or else the architecture that such a layer belongs to."""
    if path := os.environ.get(VARIABLE):
        return path
    signs = {
        "LongcatFlashForCausalLM": spec.zero_experts > 0,
        "GptOssForCausalLM": spec.is_gpt_oss,
        "KimiK3ForConditionalGeneration": spec.activation == "situ",
        "NemotronHForCausalLM": spec.activation == "ungated relu2",
        "DeepseekV4ForCausalLM": spec.has_fp4_experts_of_fp8,
        "Llama4ForCausalLM": spec.weight_on_input,
    }
    by_router = "DeepseekV3ForCausalLM" if spec.grouped_routing else PLAIN
    by_size = _BY_SIZE.get((spec.experts, spec.top_k, spec.hidden), by_router)
    return next((name for name, fits in signs.items() if fits), by_size)


def config_of(model: str) -> dict[str, Any]:
    """A config.json, without the model's own quantization and code."""
    if model in _CONFIGS:
        return {"architectures": [model], **_CONFIGS[model]}
    path = Path(model)
    config: dict[str, Any] = json.loads((path / "config.json" if path.is_dir() else path).read_text())
    for part in (config, config.get("text_config", {})):
        for key in ("quantization_config", "compression_config", "auto_map"):
            part.pop(key, None)
    return config
