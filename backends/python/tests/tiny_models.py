"""Tiny random models of transformers' own classes, saved with what their MoE block computes."""

import contextlib
import importlib
import json
import re
import subprocess
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

from moecheck._program import program

HIDDEN = 128
TOKENS = 24
MOST_PARAMETERS = 1e8

# Each goes to the configurations that have it.
SMALL = {
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"), 16),
    **dict.fromkeys(
        ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"), 3
    ),
    **dict.fromkeys(("moe_intermediate_size", "expert_ffn_hidden_size"), 32),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_experts_intermediate_size"), 64),
    **dict.fromkeys(("share_expert_dim", "moe_shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_hidden_size", "dense_intermediate_size"), 96),
    **dict.fromkeys(("intermediate_size_mlp", "mlp_only_intermediate_size"), 96),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 64),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank"), 16),
    **{"hidden_size": HIDDEN, "num_hidden_layers": 4, "num_layers": 2, "zero_expert_num": 8},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "mamba_n_heads": 4, "mamba_num_heads": 8},
    "swiglu_limit": 1.0,  # low enough to matter
}
LIMITS = {"routed": [0.0, 0.0, 0.0, 1.0], "shared": [0.0, 0.0, 0.0, 2.0]}
# What a family needs to be built at all, or to use all of its layer.
OWN = {
    "axk2": {"n_group": 4, "topk_group": 2},
    "bailing_hybrid": {
        "expert_swiglu_limit_list": LIMITS["routed"],
        "share_expert_swiglu_limit_list": LIMITS["shared"],
    },
    "dbrx": {
        **{"d_model": HIDDEN, "n_heads": 2, "n_layers": 2},
        "ffn_config": {"ffn_hidden_size": 32, "moe_top_k": 2},
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] + ["sparse"] * 3, "n_group": 1, "topk_group": 1},
    "dots1": {"n_shared_experts": 2},
    "gemma4_text": {"enable_moe_block": True},
    "granitemoehybrid": {"shared_intermediate_size": 64},
    "granitemoeshared": {"shared_intermediate_size": 64},
    "hunyuan_v1_moe": {"head_dim": 64},
    "inkling2_loop_text": {"unpadded_vocab_size": 60},
    "inkling2_text": {"unpadded_vocab_size": 60},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["full_attention"] * 4},
    "phimoe": {"num_experts_per_tok": 2, "router_jitter_noise": 0.1},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256},
        **{"indexer_budget": 64, "indexer_compress_ratio": 4},
    },
    "step3p5": {
        "moe_router_scaling_factor": 3.0,
        "swiglu_limits": LIMITS["routed"],
        "swiglu_limits_shared": LIMITS["shared"],
    },
}


def moe_families():
    """The folders of transformers whose model defines experts, or which configure another folder's."""
    experts = re.compile(r"^class \w*(Experts|MoE|Moe|MOE)\w*\(nn\.Module", re.MULTILINE)
    families = []
    for folder in sorted((Path(transformers.__file__).parent / "models").iterdir()):
        models = [file.read_text() for file in folder.glob("modeling_*.py")]
        configs = [] if models else [file.read_text() for file in folder.glob("configuration_*.py")]
        if any(map(experts.search, models)) or any("routed_experts" in text for text in configs):
            families.append(folder.name)
    return families


def language_config_class(family):
    types = [name for name in CONFIG_MAPPING_NAMES if model_type_to_module_name(name) == family]
    types.sort(key=lambda name: (not name.endswith("_text"), name != family, len(name)))
    outer = transformers.CONFIG_MAPPING[types[0]]
    return outer.sub_configs.get("text_config", outer)


def tiny_config(family, **changes):
    config_class = language_config_class(family)
    known = config_class().to_dict()
    small = {key: value for key, value in SMALL.items() if key in known}
    return config_class(**small | OWN.get(config_class.model_type, {}) | changes)


def model_of(config):
    with contextlib.suppress(ValueError):
        return transformers.AutoModelForCausalLM.from_config(config)
    modeling = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    for name, model_class in vars(modeling).items():
        is_model = name.endswith("Model") and "PreTrained" not in name
        if is_model and getattr(model_class, "config_class", None) is type(config):
            return model_class._from_config(config)
    raise LookupError(f"no model takes a {type(config).__name__}")


class TinyModel:
    """Its last MoE layer has random weights that bf16 holds."""

    def __init__(self, config):
        with torch.device("meta"):
            size = sum(parameter.numel() for parameter in model_of(config).parameters())
        assert size < MOST_PARAMETERS, f"{size} parameters: SMALL lacks a key of this family"
        torch.manual_seed(0)
        self.model = model_of(config).eval().requires_grad_(False)
        name, self.block = [
            (name, module)
            for name, module in self.model.named_modules()
            if "experts" in module._modules and "mtp" not in name
        ][-1]
        self.layer = int(re.search(r"(?:layers|blocks)\.(\d+)", name)[1])
        # Granite's shared expert lies beside the block.
        self.beside = getattr(self.model.get_submodule(name.rpartition(".")[0]), "shared_mlp", None)
        for module in filter(None, (self.block, self.beside)):
            for tensor in (*module.parameters(), *module.buffers()):
                if tensor.is_floating_point():
                    tensor.copy_((torch.randn_like(tensor) * 0.12).bfloat16())
        if hasattr(getattr(self.block, "gate", None), "tid2eid"):
            table = self.block.gate.tid2eid
            table.copy_(torch.rand(len(table), SMALL["num_experts"]).argsort()[:, : table.shape[1]])

    def run(self):
        """The tensors of an expected.safetensors."""
        x, residual = torch.randn(2, TOKENS, HIDDEN).bfloat16().float()
        tensors = {"hidden_states": x.bfloat16()}
        if hasattr(self.block, "self_attn"):  # Gemma's router and experts lie in the decoder layer
            _, weights, ids = self.block.router(residual)
            out = self.block.experts(x, ids, weights)
            tensors["router_hidden_states"] = residual
        elif hasattr(getattr(self.block, "gate", None), "tid2eid"):
            tensors["input_ids"] = torch.arange(TOKENS)
            out = self.block(x[None], input_ids=tensors["input_ids"][None])
        else:
            out = self.block(x[None].clone())
        out = out[0] if isinstance(out, tuple) else out
        if self.beside is not None:
            out = out + self.beside(x)
        return tensors | {"output_f32": out.reshape(TOKENS, HIDDEN)}

    def save(self, folder):
        expected = self.run()
        self.model.bfloat16().save_pretrained(folder)
        self.model.float()
        save_expected(folder, expected, self.layer)


def save_expected(folder, tensors, layer, limit=1e-5):
    match = json.dumps({"rule": "checkpoint", "limit": limit})
    metadata = {
        "op": "checkpoint_moe_layer",
        "layer": str(layer),
        "outputs": '["output_f32"]',
        "match": match,
    }
    save_file(
        {name: t.contiguous().clone() for name, t in tensors.items()},
        folder / "expected.safetensors",
        metadata,
    )


def change_config(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def run_program(*arguments):
    return subprocess.run(
        [program(), *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
