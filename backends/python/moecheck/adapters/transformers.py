"""The experts modules of transformers' own models, on a GPU if there is one."""

from typing import Any

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters._options import GPT_OSS, ROUTING, activation_of, require, require_layer
from moecheck.adapters._routes import FLOATS, Router, is_capturing, router_of, routes_of
from moecheck.adapters._weights import interleave_halves, with_fused_shared

_FUNCTIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_pytorch_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "identity": "linear",
}
_ACTIVATIONS = (GPT_OSS, *(form.format(f) for f in _FUNCTIONS for form in ("{}", "{}+limit", "ungated {}")))
_OPTIONS = (*ROUTING, "dtype=fp16", "expert_bias", "ep", "shared=fused", "row_padding")


def _accept(tensors: Tensors, params: Params) -> None:
    schemes = ("bf16", "fp16")
    require_layer(
        "transformers", tensors, params, schemes=schemes, activations=_ACTIVATIONS, options=_OPTIONS
    )
    gpt_oss = activation_of(params) == GPT_OSS
    require(gpt_oss or "b13" not in tensors, "only its gpt-oss experts have biases")
    require(not gpt_oss or params["beta"] == 1, "its gpt-oss experts have beta=1")
    if params["tactic"] == "grouped_mm":
        require(params["hidden"] % 8 == params["intermediate"] % 8 == 0, "grouped_mm takes rows of 16n bytes")
    if "routing" in params:
        router = router_of(tensors, params)
        plain = router.score == "softmax" and router.bias is None and router.groups == 1 and router.scale == 1
        require(plain or (router.score == "sigmoid" and router.bias is not None), "it has no such router")


def _experts_module(params: Params, experts: int) -> Any:
    """Builds the experts of the model that has the case's activation, without memory for their weights."""
    from transformers import DeepseekV4Config, GptOssConfig, NemotronHConfig, Qwen3MoeConfig

    hidden, width, function = params["hidden"], params["intermediate"], _FUNCTIONS[params["activation"]]
    module: Any
    config: Any
    if activation_of(params) == GPT_OSS:
        from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

        module, config = GptOssExperts, GptOssConfig()
        fields = {"num_local_experts": experts, "intermediate_size": width}
    elif not params["gated"]:
        from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

        module, config = NemotronHExperts, NemotronHConfig()
        fields = {"n_routed_experts": experts, "moe_intermediate_size": width, "mlp_hidden_act": function}
    elif "limit" in params:
        from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts

        module, config = DeepseekV4Experts, DeepseekV4Config()
        fields = {"num_local_experts": experts, "intermediate_size": width, "hidden_act": function}
    else:
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

        module, config = Qwen3MoeExperts, Qwen3MoeConfig()
        fields = {"num_experts": experts, "moe_intermediate_size": width, "hidden_act": function}
    config.update({"hidden_size": hidden, **fields})
    with torch.device("meta"):
        return module(config)


def _eager_takes_gaps(params: Params) -> bool:
    """Whether eager experts take a slot without an expert, which differs by model and release.

    It is tried on the CPU, where a refusal costs no device.
    """
    module = _experts_module({**params, "hidden": 8, "intermediate": 8}, 1).to_empty(device="cpu")
    module.config._experts_implementation = "eager"
    try:
        module(torch.zeros(1, 8), torch.ones(1, 1, dtype=torch.int64), torch.zeros(1, 1))
    except (RuntimeError, IndexError):
        return False
    return True


def _prepare(weights: Tensors, params: Params) -> Tensors:
    weights = with_fused_shared(weights, params)
    w13, w2 = weights["w13"], weights["w2"]
    module = _experts_module(params, len(w2))
    state = {"gate_up_proj" if params["gated"] else "up_proj": w13, "down_proj": w2}
    if activation_of(params) == GPT_OSS:
        b13 = weights.get("b13", w13.new_zeros(w13.shape[:2]))
        b2 = weights.get("b2", w2.new_zeros(w2.shape[:2]))
        # A model's biases have its dtype. Those that do not fit it stay wide.
        if all(torch.equal(bias.to(w2.dtype).to(bias.dtype), bias) for bias in (b13, b2)):
            b13, b2 = b13.to(w2.dtype), b2.to(w2.dtype)
        state = {
            "gate_up_proj": interleave_halves(w13).mT.contiguous(),
            "gate_up_proj_bias": interleave_halves(b13),
            "down_proj": w2.mT.contiguous(),
            "down_proj_bias": b2,
        }
        module.alpha = params["alpha"]
    if "limit" in params:
        module.limit = params["limit"]
    module.load_state_dict(state, assign=True)
    return {**weights, "module": module, "eager_takes_gaps": _eager_takes_gaps(params)}


def _select(x: torch.Tensor, logits: torch.Tensor, router: Router) -> tuple[torch.Tensor, torch.Tensor]:
    """transformers' routers start with their GEMM. An identity matrix there lets them take logits."""
    from transformers import DeepseekV3Config, Qwen3MoeConfig
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

    experts = logits.shape[1]
    common = {
        "hidden_size": experts,
        "num_experts_per_tok": router.top_k,
        "norm_topk_prob": router.renormalize,
    }
    state = {"weight": torch.eye(experts, dtype=FLOATS["f32"], device=logits.device)}
    module: Any
    config: Any
    if router.bias is None:
        module, config = Qwen3MoeTopKRouter, Qwen3MoeConfig()
        config.update({**common, "num_experts": experts})
    else:
        module, config = DeepseekV3TopkRouter, DeepseekV3Config()
        config.update({**common, "n_routed_experts": experts, "routed_scaling_factor": router.scale})
        config.update({"n_group": router.groups, "topk_group": router.kept_groups})
        state["e_score_correction_bias"] = router.bias
    with torch.device("meta"):
        gate = module(config)
    gate.load_state_dict(state, assign=True)
    _, weights, ids = gate(logits.float())
    return weights, ids


@backend(
    name="transformers",
    requires=["transformers.integrations.moe"],
    device="cuda" if torch.cuda.is_available() else "cpu",
    accept=_accept,
    prepare=_prepare,
    tactics=["grouped_mm", "eager"],
    profile=lambda tensors, params: "transformers-" + params["tactic"].replace("_", "-"),
    stages=["topk_ids", "topk_weights"],
)
def moe(tensors: Tensors, params: Params) -> Tensors:
    module, eager = tensors["module"], params["tactic"] == "eager"
    on_device = not eager and params["dtype"] == "bf16"
    require(on_device or not is_capturing(tensors["x"]), "these experts read the routing on the host")
    narrow = not module.has_bias or module.down_proj_bias.dtype == module.down_proj.dtype
    require(narrow or not eager, "its eager experts take no float32 biases")
    routes = routes_of(tensors, params, _select).on_this_rank(tensors)
    weights = routes.weights
    if routes.has_gaps:
        require(
            not eager or tensors["eager_takes_gaps"], "these eager experts take no slot without an expert"
        )
        # As its expert-parallel router leaves them.
        weights = weights.masked_fill(routes.ids < 0, 0)
    module._is_expert_parallel = routes.has_gaps
    module.config._experts_implementation = params["tactic"]
    return {"out": module(tensors["x"], routes.ids_with_spare().long(), weights), **routes.stages}
