"""From a case to FlashInfer's `MoEConfig`."""

from typing import Any

from moecheck._declaration import Params, Tensors
from moecheck.adapters import _flashinfer
from moecheck.adapters._options import ROUTING, SWIGLU, activation_of, options_of, require, require_layer

# The `QuantFormat` of each scheme's weights and activations. None is the layer's dtype.
_FORMATS = {
    "bf16": ("BF16", None),
    "fp16": ("FP16", None),
    "fp8_tensor": ("FP8PerTensor", "FP8PerTensor"),
    "fp8_block": ("DeepSeekFp8", "DeepSeekFp8"),
    "mxfp8": ("MXFP8", "MXFP8"),
    "mxfp4": ("MXFP4", "MXFP4"),
    "mxfp4_a8": ("MXFP4", "MXFP8"),
    "mxfp4_a16": ("MXFP4", None),
    "nvfp4": ("NVFP4", "NVFP4"),
    "int4_a16": ("MXINT4", None),
}
# Its back ends for these weights and 16-bit activations have no scheme of their own.
WEIGHT_ONLY_SCHEMES = ("fp8_tensor", "mxfp8", "nvfp4")
_ACTIVATIONS = {
    **dict.fromkeys(SWIGLU, "SwiGLU"),
    **dict.fromkeys(("situ", "situ+limit"), "SiTU"),
    "silu_step": "SwiGLUStep",
    "gelu": "GeGLU",
    "gelu_tanh": "GeGLUTanh",
    **{f"ungated {name.lower()}": name for name in ("GELU", "ReLU", "ReLU2", "SiLU", "Identity")},
}
_CONSTANTS = {
    "SwiGLU": {"alpha": "alpha", "beta": "beta", "limit": "limit"},
    "SiTU": {"alpha": "gate_scale", "beta": "linear_scale", "limit": "clamp_limit"},
    "SwiGLUStep": {"limit": "limit"},
}
_OPTIONS = (*ROUTING, "dtype=fp16", "scales=static", "split_scales", "ep", "shared=fused", "unsummed")


def require_expressible(tensors: Tensors, params: Params) -> None:
    require_layer("MoELayer", tensors, params, schemes=_FORMATS, activations=_ACTIVATIONS, options=_OPTIONS)
    require(params.get("group_size", 32) == 32, "its INT4 has groups of 32")
    is_split = "split_scales" in options_of(tensors, params)
    require(params["scheme"] == "nvfp4" or not is_split, "its gate and up share one FP8 scale")


def quant_config(params: Params, *, weight_only: bool) -> Any:
    from flashinfer.fused_moe.api import QuantConfig, QuantFormat

    dtype, (weight, activation) = params["dtype"].upper(), _FORMATS[params["scheme"]]
    activation = dtype if weight_only else activation or dtype
    return QuantConfig(QuantFormat[weight], QuantFormat[activation], QuantFormat[dtype])


def moe_config(
    tensors: Tensors, params: Params, quant: Any, backends: tuple[Any, ...], first_expert: int = 0
) -> Any:
    from flashinfer.fused_moe import api

    experts = api.ExpertConfig(
        params["intermediate"],
        local_expert_offset=first_expert,
        local_num_experts=len(tensors["w2"]),
        num_fused_shared_experts=int(bool(params.get("shared_fused"))),
    )
    most_tokens = {"tune_max_num_tokens": params["capacity"]} if "capacity" in params else {}
    return api.MoEConfig(
        routing=_routing(tensors, params),
        quant=quant,
        experts=experts,
        activation=_activation(params),
        backend=api.BackendOptions(backends),
        execution=api.ExecutionConfig(**most_tokens),
        finalize=api.MoEFinalizeConfig(do_finalize=not params["unsummed"]),
    )


def _activation(params: Params) -> Any:
    from flashinfer.fused_moe import api

    name = _ACTIVATIONS[activation_of(params)]
    constants = {field: params[key] for key, field in _CONSTANTS.get(name, {}).items() if key in params}
    return getattr(api, name)(**constants)


def _routing(tensors: Tensors, params: Params) -> Any:
    from flashinfer.fused_moe.api import RoutingConfig

    if "routing" not in params:
        return RoutingConfig(params["experts"], params["top_k"])
    method = _flashinfer.routing_method(tensors, params)
    constants = _flashinfer.router_constants(tensors, params)
    return RoutingConfig(params["experts"], params["top_k"], method, **constants)
