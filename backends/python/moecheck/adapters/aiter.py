"""AITER's `fused_moe`, behind its own routers."""

import os

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck._reports import ran
from moecheck.adapters._options import GPT_OSS, ROUTING, activation_of, options_of, require, require_layer
from moecheck.adapters._routes import Router, router_of, routes_of
from moecheck.adapters._weights import as_loaded, require_native_fp8

_QUANT_TYPES = {
    "bf16": "No",
    "fp16": "No",
    "fp8_tensor": "per_Tensor",
    "fp8_channel": "per_Token",
    "int8": "per_Token",
    "fp8_block": "per_1x128",
    **dict.fromkeys(("mxfp4", "mxfp4_a8", "mxfp4_a16"), "per_1x32"),
}
_ACTIVATIONS = {"silu": "Silu", "silu+limit": "Silu", GPT_OSS: "Swiglu", "gelu": "Gelu", "situ": "Situv2"}
_OPTIONS = (
    *ROUTING,
    *("dtype=fp16", "fnuz", "scales=static", "expert_bias", "weight_on=gemm1", "ep", "shared=fused"),
)


def is_gfx950() -> bool:
    return torch.version.hip is not None and "gfx950" in torch.cuda.get_device_properties().gcnArchName


def _accept(tensors: Tensors, params: Params) -> None:
    require_layer(
        "fused_moe", tensors, params, schemes=_QUANT_TYPES, activations=_ACTIVATIONS, options=_OPTIONS
    )
    require_native_fp8(params)
    activation = _ACTIVATIONS[activation_of(params)]
    if activation == "Swiglu":
        fixed = abs(params["alpha"] - 1.702) < 1e-6 and params["beta"] == 1
        require(fixed, "its Swiglu has alpha=1.702 beta=1")
    _require_mxfp4_kernel(tensors, params, activation)
    require(len(tensors["x"]) > 0, "frameworks do not call it without tokens")
    if "routing" in params:
        router = router_of(tensors, params)
        scores = ("softmax", "sigmoid") if router.bias is None else ("sigmoid",)
        require(router.score in scores, "it has no such router")


def _require_mxfp4_kernel(tensors: Tensors, params: Params, activation: str) -> None:
    scheme = params["scheme"]
    require(activation != "Situv2" or scheme.startswith("mxfp4"), "it has situ only for MXFP4 weights")
    require(scheme != "mxfp4_a8" or is_gfx950(), "mxfp4_a8 needs gfx950")
    if scheme in ("mxfp4_a8", "mxfp4_a16"):
        require(params["intermediate"] % 128 == 0, f"its shuffle for {scheme} takes multiples of 128")
    if scheme == "mxfp4_a16" and activation == "Situv2":
        for option in sorted(options_of(tensors, params) & {"expert_bias", "ep", "weight_on=gemm1"}):
            raise NotImplementedError(f"its situ kernel for mxfp4_a16 does not take {option}")
    elif scheme == "mxfp4_a16":
        require(activation == "Swiglu" and len(tensors["x"]) < 256, "it would quantize these activations")


def _choose_activation_format(params: Params) -> None:
    """With MXFP4 weights AITER has no argument for the format, and reads these settings in each call."""
    scheme = params["scheme"]
    os.environ.update(
        # By default a small batch goes to a bf16 kernel, which does not exist for plain SiLU.
        AITER_BF16_FP8_MOE_BOUND="0",
        AITER_SITUV2_A8W4=str(int(scheme == "mxfp4_a8")),
        AITER_SITUV2_A4W4=str(int(scheme == "mxfp4")),
    )


def shuffled_a16w4(weights: Tensors, *, gate_up: bool) -> Tensors:
    """MXFP4 weights and scales, as bytes, for FP8 or 16-bit activations."""
    from aiter.ops.shuffle import shuffle_scale_a16w4, shuffle_weight_a16w4

    shuffled = {}
    for name, interleave in (("w13", gate_up), ("w2", False)):
        scales = weights[f"{name}_scale"]
        shuffled[name] = shuffle_weight_a16w4(weights[name], 16, interleave)
        shuffled[f"{name}_scale"] = shuffle_scale_a16w4(scales.flatten(0, 1), len(scales), interleave)
    return shuffled


def _prepare(weights: Tensors, params: Params) -> Tensors:
    from aiter.ops.shuffle import shuffle_weight
    from aiter.utility.fp4_utils import e8m0_shuffle

    scheme, ready = params["scheme"], as_loaded(weights, params)
    if scheme in ("mxfp4_a8", "mxfp4_a16"):
        ready.update(shuffled_a16w4(ready, gate_up=scheme == "mxfp4_a8"))
    else:
        ready.update({name: shuffle_weight(ready[name], layout=(16, 16)) for name in ("w13", "w2")})
    for name in ("w13", "w2"):
        scale = f"{name}_scale"
        if scheme == "mxfp4":
            ready[scale] = e8m0_shuffle(ready[scale].flatten(0, 1))
        if _QUANT_TYPES[scheme] == "per_1x32":
            ready[name] = ready[name].view(torch.float4_e2m1fn_x2)
            ready[scale] = ready[scale].view(torch.float8_e8m0fnu)
        # It reads this from the tensor, and a view does not inherit it.
        ready[name].is_shuffled = True
    return ready


def _select(x: torch.Tensor, logits: torch.Tensor, router: Router) -> tuple[torch.Tensor, torch.Tensor]:
    from aiter.fused_moe import fused_topk
    from aiter.ops.topk import biased_grouped_topk, grouped_topk

    if (router.score, router.groups, router.scale) == ("softmax", 1, 1):
        weights, ids = fused_topk(x, logits, router.top_k, router.renormalize)
        return weights, ids
    weights = logits.new_empty((len(x), router.top_k), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    common = (weights, ids, router.groups, router.kept_groups, router.renormalize)
    if router.bias is None:
        grouped_topk(
            logits, *common, is_softmax=router.score == "softmax", routed_scaling_factor=router.scale
        )
    else:
        biased_grouped_topk(logits.float(), router.bias, *common, routed_scaling_factor=router.scale)
    return weights, ids


@backend(
    name="aiter",
    requires=["aiter.fused_moe"],
    device="cuda",
    accept=_accept,
    hidden_multiple=128,
    intermediate_multiple=64,
    prepare=_prepare,
    profile="aiter",
    stages=["topk_ids", "topk_weights"],
)
def moe(tensors: Tensors, params: Params) -> Tensors:
    from aiter.fused_moe import fused_moe
    from aiter.ops.enum import ActivationType, QuantType

    routes, mask = routes_of(tensors, params, _select), None
    if routes.has_gaps or "expert_map" in tensors:
        # It drops a route only through the mask, whose last entry is for the spare id.
        everyone = routes.ids.new_zeros(routes.experts)
        mask = torch.nn.functional.pad((tensors.get("expert_map", everyone) >= 0).int(), (0, 1))
    has_no_mask = (params["scheme"], params["activation"]) == ("mxfp4_a16", "situ")
    require(mask is None or not has_no_mask, "its situ kernel for mxfp4_a16 takes no slot without an expert")
    _choose_activation_format(params)
    situ = {"beta": params["alpha"], "linear_beta": params["beta"]} if params["activation"] == "situ" else {}
    out = fused_moe(
        tensors["x"],
        tensors["w13"],
        tensors["w2"],
        routes.weights,
        routes.ids_with_spare().int(),
        expert_mask=mask,
        activation=getattr(ActivationType, _ACTIVATIONS[activation_of(params)]),
        quant_type=getattr(QuantType, _QUANT_TYPES[params["scheme"]]),
        doweight_stage1=params["weight_on"] == "gemm1",
        w1_scale=tensors.get("w13_scale"),
        w2_scale=tensors.get("w2_scale"),
        a1_scale=tensors.get("x_scale"),
        a2_scale=tensors.get("act_scale"),
        bias1=tensors.get("b13"),
        bias2=tensors.get("b2"),
        swiglu_limit=params.get("limit"),
        gate_mode="interleave" if params["scheme"] == "mxfp4_a8" else "separated",
        **situ,
    )
    ran("fused_moe")
    return {"out": out, **routes.stages}
