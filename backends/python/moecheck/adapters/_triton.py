"""The Triton kernel that vLLM and SGLang both descend from."""

from collections.abc import Collection

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import ROUTING, require, require_layer
from moecheck.adapters._weights import FP8_SCHEMES, as_loaded, require_native_fp8

_SCHEMES = ("bf16", "fp16", *FP8_SCHEMES, "int8", "int4_a16")
_OPTIONS = ("dtype=fp16", "fnuz", "scales=static", "zero_points", "expert_bias", "weight_on=gemm1", "ep")


def require_triton(tensors: Tensors, params: Params, activations: Collection[str], *more: str) -> None:
    options = (*ROUTING, *_OPTIONS, "shared=fused", *more)
    require_layer(
        "fused_experts", tensors, params, schemes=_SCHEMES, activations=activations, options=options
    )
    require_native_fp8(params)
    require(params["scheme"] != "int4_a16" or "b13" not in tensors, "its W4A16 kernel takes no bias")


def for_triton(weights: Tensors, params: Params) -> Tensors:
    """It reads the zero points of two rows from one byte."""
    loaded = as_loaded(weights, params)
    for name in {"w13_zero", "w2_zero"} & loaded.keys():
        loaded[name] = (loaded[name][:, 0::2] | (loaded[name][:, 1::2] << 4)).contiguous()
    return loaded
