"""vLLM's Triton `fused_experts`, behind its own routers."""

import math
from typing import Any

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters._options import GPT_OSS, SWIGLU, activation_of, require
from moecheck.adapters._routes import Router, router_of, routes_of
from moecheck.adapters._triton import for_triton, require_triton
from moecheck.adapters._weights import block_shape_of, interleave_halves

_ACTIVATIONS = {
    "silu": "silu",
    "silu+limit": "silu",
    GPT_OSS: "swigluoai",
    "silu_step": "swiglustep",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "ungated silu": "silu_no_mul",
    "ungated gelu": "gelu_no_mul",
    "ungated gelu_tanh": "gelu_tanh_no_mul",
    "ungated relu2": "relu2_no_mul",
}
_MOST_IDS = 992  # moe_align_block_size rounds them up to a warp, and must stay under 1024


def _accept(tensors: Tensors, params: Params) -> None:
    require_triton(tensors, params, _ACTIVATIONS)
    scheme, activation = params["scheme"], activation_of(params)
    whole_blocks = params["hidden"] % 128 == 0 and params["intermediate"] % 128 == 0
    require(scheme != "fp8_block" or whole_blocks, "its block quantizer takes whole groups of 128")
    require(scheme != "fp8_block" or activation != GPT_OSS, "swigluoai interleaves rows, which splits blocks")
    ids = params["experts"] + bool(params.get("shared_fused")) + 1  # one may stand for no expert
    require(ids <= _MOST_IDS, f"it sorts at most {_MOST_IDS} expert ids")
    if "routing" in params:
        router = router_of(tensors, params)
        require(router.score != "sqrt_softplus" or router.groups == 1, "grouped_topk has no sqrt_softplus")


def _profile(tensors: Tensors, params: Params) -> dict[str, Any] | None:
    """Small W4A16 batches go to a CUDA kernel that adds its tiles of K to the output in 16 bits."""
    if params["scheme"] != "int4_a16" or len(tensors["x"]) == 0:
        return None
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        get_moe_wna16_block_config,
        should_moe_wna16_use_cuda,
        try_get_optimal_moe_config,
    )

    shared = int(bool(params.get("shared_fused")))
    w13, w2 = ((len(tensors[name]) + shared, *tensors[name].shape[1:]) for name in ("w13", "w2"))
    tokens, top_k, group_size = len(tensors["x"]), params["top_k"] + shared, params["group_size"]
    if not should_moe_wna16_use_cuda(tokens * top_k, group_size, w2[0], 4):
        return None
    config = try_get_optimal_moe_config(w13, w2, top_k, "int4_w4a16", tokens, [0, group_size])

    def split_k(shape: tuple[int, ...], routes_of_a_row: int) -> dict[str, Any]:
        rows, depth = shape[1], 2 * shape[2]
        tile = get_moe_wna16_block_config(
            config=config,
            use_moe_wna16_cuda=True,
            num_valid_tokens=tokens * top_k,
            size_k=depth,
            size_n=rows,
            num_experts=rows,  # as its launcher passes
            group_size=group_size,
            real_top_k=routes_of_a_row,
            block_size_m=config["BLOCK_SIZE_M"],
        )
        return {"splits": math.ceil(depth / {**config, **tile}["BLOCK_SIZE_K"]), "narrow_splits": True}

    return {"name": "vllm-wna16", "gemm1": split_k(w13, top_k), "gemm2": split_k(w2, 1)}


def _prepare(weights: Tensors, params: Params) -> Tensors:
    if activation_of(params) == GPT_OSS:
        by_row = ("w13", "w13_scale", "w13_zero", "b13", "shared_w13", "shared_w13_scale", "shared_w13_zero")
        weights = {name: _interleaved(name, t) if name in by_row else t for name, t in weights.items()}
    return for_triton(weights, params)


def _interleaved(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if name.startswith("shared_"):
        return _interleaved("", tensor[None])[0]
    return interleave_halves(tensor) if tensor.dim() > 1 and tensor.shape[1] > 1 else tensor


def _select(x: torch.Tensor, logits: torch.Tensor, router: Router) -> tuple[torch.Tensor, torch.Tensor]:
    common = {"topk": router.top_k, "renormalize": router.renormalize, "scoring_func": router.score}
    scaled = {"e_score_correction_bias": router.bias, "routed_scaling_factor": router.scale}
    if router.groups > 1:
        from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

        groups = {"num_expert_group": router.groups, "topk_group": router.kept_groups}
        weights, ids = grouped_topk(x, logits, **common, **scaled, **groups)
    elif router.bias is not None or router.score == "sqrt_softplus":
        from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import fused_topk_bias

        common["scoring_func"] = router.score.replace("_", "")
        weights, ids = fused_topk_bias(x, logits, **common, **scaled)
    else:
        from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

        weights, ids, _ = fused_topk(x, logits, **common)
        weights = weights if router.scale == 1 else weights * router.scale
    return weights, ids


def _quant_config(tensors: Tensors, params: Params) -> Any:
    from vllm.model_executor.layers.fused_moe import config

    scheme = params["scheme"]
    swiglu = activation_of(params) in SWIGLU
    common = {
        "w1_scale": tensors.get("w13_scale"),
        "w2_scale": tensors.get("w2_scale"),
        "w1_zp": tensors.get("w13_zero"),
        "w2_zp": tensors.get("w2_zero"),
        "w1_bias": tensors.get("b13"),
        "w2_bias": tensors.get("b2"),
        "block_shape": block_shape_of(params),
        "gemm1_alpha": params["alpha"] if swiglu and params["alpha"] != 1 else None,
        "gemm1_beta": params["beta"] if swiglu and params["beta"] != 0 else None,
        "gemm1_clamp_limit": params.get("limit"),
    }
    if scheme == "int4_a16":
        return config.int4_w4a16_moe_quant_config(**common)
    per_row = scheme in ("fp8_channel", "int8")
    return config.FusedMoEQuantConfig.make(
        None if scheme in ("bf16", "fp16") else tensors["w13"].dtype,
        per_act_token_quant=per_row,
        per_out_ch_quant=per_row,
        a1_scale=tensors.get("x_scale"),
        a2_scale=tensors.get("act_scale"),
        **common,
    )


@backend(
    name="vllm",
    requires=["vllm.model_executor.layers.fused_moe.fused_moe"],
    device="cuda",
    accept=_accept,
    prepare=_prepare,
    profile=_profile,
    stages=["topk_ids", "topk_weights"],
)
def moe(tensors: Tensors, params: Params) -> Tensors:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    routes = routes_of(tensors, params, _select)
    expert_map = tensors.get("expert_map")
    if routes.has_gaps:
        # It drops a route only through the map, so the spare id maps to no expert.
        identity = torch.arange(routes.experts, dtype=torch.int32, device=routes.ids.device)
        expert_map = torch.nn.functional.pad(identity if expert_map is None else expert_map, (0, 1), value=-1)
    out = fused_experts(
        tensors["x"],
        tensors["w13"],
        tensors["w2"],
        routes.weights,
        routes.ids_with_spare(),
        activation=MoEActivation(_ACTIVATIONS[activation_of(params)]),
        apply_router_weight_on_input=params["weight_on"] == "gemm1",
        global_num_experts=routes.experts + routes.has_gaps,
        expert_map=expert_map,
        quant_config=_quant_config(tensors, params),
    )
    return {"out": out, **routes.stages}
