"""What FlashInfer's entry points, and SGLang's wrapper around them, have in common."""

from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import SWIGLU, activation_of, require
from moecheck.adapters._weights import swap_halves

E4M3 = torch.float8_e4m3fn
ACTIVATIONS = {
    **dict.fromkeys(SWIGLU, "Swiglu"),
    "silu_step": "SwigluStep",
    "situ": "Situ",
    "gelu": "Geglu",
    "gelu_tanh": "GegluTanh",
    **{f"ungated {name}": name.capitalize() for name in ("gelu", "relu", "silu", "relu2", "identity")},
}
# By score, normalization, and whether there is a selection bias.
_ROUTING_METHODS = {
    ("softmax", "none", False): "Default",
    ("none", "softmax", False): "Renormalize",
    ("softmax", "sum", False): "RenormalizeNaive",
    ("sigmoid", "sum", True): "DeepSeekV3",
    ("sigmoid", "sum", False): "SigmoidRenorm",
    ("sigmoid", "none", False): "Sigmoid",
    ("none", "sigmoid", False): "TopKSigmoid",
    ("none", "none", False): "TopK",
}


def activation_type(params: Params) -> Any:
    from flashinfer.tllm_enums import ActivationType

    return ActivationType[ACTIVATIONS[activation_of(params)]]


def routing_method(tensors: Tensors, params: Params) -> Any:
    from flashinfer.tllm_enums import RoutingMethodType

    if "routing" not in params:
        return RoutingMethodType.TopK
    routing = params["routing"]
    key = (routing["score"], routing["post"], "bias" in tensors)
    require(key in _ROUTING_METHODS and "valid_tokens" not in routing, "it has no such routing method")
    method = _ROUTING_METHODS[key]
    if routing["n_group"] > 1:
        as_deepseek = method == "DeepSeekV3" and (routing["group_score"], routing["mask"]) == ("top2", "-inf")
        require(as_deepseek, "it has groups only as DeepSeek-V3 does")
    if params["weight_on"] == "gemm1":
        require(method == "TopKSigmoid" and params["top_k"] == 1, "only Llama 4's router scales the input")
        method = "Llama4"
    return RoutingMethodType[method]


def up_first(weights: Tensors, params: Params) -> Tensors:
    """Its kernels read W13 as [up; gate]. Scales per tensor stay as they are."""
    by_row = {"w13", "b13"} if params["scheme"] == "fp8_tensor" else {"w13", "b13", "w13_scale"}
    return {name: swap_halves(t) if name in by_row and params["gated"] else t for name, t in weights.items()}


def accumulator_scales(weights: Tensors, params: Params) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each expert, what dequantizes the accumulator of the gate, of up, and of the second GEMM."""
    experts = len(weights["w2"])
    if "x_scale" not in weights:
        ones = torch.ones(experts, dtype=torch.float32, device=weights["w2"].device)
        return ones, ones, ones
    suffix = "_scale2" if params["scheme"] == "nvfp4" else "_scale"
    first = weights[f"w13{suffix}"].reshape(experts, -1) * weights["x_scale"]
    return first[:, 0].contiguous(), first[:, -1].contiguous(), weights[f"w2{suffix}"] * weights["act_scale"]


def activation_constants(weights: Tensors, params: Params) -> dict[str, torch.Tensor]:
    """Those of alpha, beta and limit that the case sets, for each expert."""
    situ, activation = params["activation"] == "situ", activation_of(params)
    wanted = [name for name in ("alpha", "beta") if situ or f"+{name}" in activation]
    wanted += ["limit"] if "limit" in params else []
    like = weights["w2"]
    return {name: like.new_full((len(like),), params[name], dtype=torch.float32) for name in wanted}


def quantized_input(tensors: Tensors, params: Params) -> tuple[torch.Tensor, torch.Tensor | None]:
    """x and its block scales, unswizzled. FlashInfer leaves FP8 with float32 scales to its caller."""
    from flashinfer import fp4_quantize, mxfp8_quantize

    x, scheme = tensors["x"], params["scheme"]
    if scheme == "fp8_tensor":
        return (x.float() * tensors["x_scale"].reciprocal()).clamp(-448, 448).to(E4M3), None
    if scheme == "fp8_block":
        groups = x.float().unflatten(1, (-1, 128))
        scales = groups.abs().amax(dim=2).clamp(min=1e-10) / 448
        return (groups / scales[..., None]).clamp(-448, 448).to(E4M3).flatten(1), scales
    if scheme == "nvfp4":
        codes, scales = fp4_quantize(x, tensors["x_scale"].reciprocal(), is_sf_swizzled_layout=False)
    elif scheme in ("mxfp8", "mxfp4_a8"):
        codes, scales = mxfp8_quantize(x, is_sf_swizzled_layout=False)
    else:
        return x, None
    return codes, scales.view(torch.uint8).reshape(len(x), -1)


def first_output(returned: Any) -> torch.Tensor:
    """Some entry points return a list, and the others are about to."""
    out: torch.Tensor = returned[0] if isinstance(returned, list | tuple) else returned
    return out
