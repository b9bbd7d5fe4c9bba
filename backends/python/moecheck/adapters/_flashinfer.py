"""What FlashInfer's entry points have in common."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck._reports import compiling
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
# The most experts, and the largest top_k with them, for which each method has a kernel.
_ROUTER_SIZES = {"Renormalize": (2048, 32), "RenormalizeNaive": (2048, 32), "DeepSeekV3": (1024, 32)}
_OTHER_ROUTER_SIZES = (256, 8)
# Each compiler's module, its class if any, its function, and what it compiles.
_COMPILERS = (
    ("flashinfer.jit.core", "JitSpec", "build_and_load", None),  # it may wait for another process's build
    ("flashinfer.jit.core", "JitSpecNvcc", "build", None),
    ("cutlass.base_dsl.compiler", "CompileCallable", "__call__", "a CuTe DSL kernel"),
    ("cuda.tile._compile", None, "compile_tile", "a cuTile kernel"),
)


@functools.cache
def watch_compilers() -> None:
    for module, owner_name, function, what in _COMPILERS:
        with contextlib.suppress(ImportError, AttributeError):  # not every installation has them all
            owner = importlib.import_module(module)
            owner = getattr(owner, owner_name) if owner_name else owner
            setattr(owner, function, _announced(getattr(owner, function), what))


def _announced(compiler: Callable[..., Any], what: str | None) -> Callable[..., Any]:
    @functools.wraps(compiler)
    def announced(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        with compiling(what or f"FlashInfer's {first.name}"):
            return compiler(first, *args, **kwargs)

    return announced


class Autotuning:
    """Runs an entry point tuned or untuned. It reads its tiles from one cache for the whole process."""

    def __init__(self) -> None:
        self._tuned: set[str] = set()

    @staticmethod
    def arguments(tensors: Tensors, params: Params) -> dict[str, int]:
        """The autotuner times every batch size up to a limit, which need not be above this call's."""
        most_tokens = 1 << max(len(tensors["x"]) - 1, 0).bit_length()
        return {"tune_max_num_tokens": most_tokens} if params["tactic"] == "auto" else {}

    def run(self, call: Callable[[], Any], tensors: Tensors, params: Params) -> torch.Tensor:
        from flashinfer.autotuner import AutoTuner, autotune

        if params["tactic"] == "auto":
            key = repr(({**params, "stages": None}, len(tensors["x"])))
            if key not in self._tuned:
                with autotune():
                    call()
                self._tuned.add(key)
        elif self._tuned:
            AutoTuner.get().clear_cache()
            self._tuned.clear()
        return first_output(call())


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
        _require_group_sizes(params)
    most_experts, most_routes = _ROUTER_SIZES.get(method, _OTHER_ROUTER_SIZES)
    fits = params["experts"] <= most_experts and params["top_k"] <= most_routes
    require(fits, f"its {method} router has no kernel for so many experts or routes")
    if params["weight_on"] == "gemm1":
        require(method == "TopKSigmoid" and params["top_k"] == 1, "only Llama 4's router scales the input")
        method = "Llama4"
    return RoutingMethodType[method]


def _require_group_sizes(params: Params) -> None:
    groups, kept = params["routing"]["n_group"], params["routing"]["topk_group"]
    require(groups <= 8 and kept <= 4, "its router keeps at most 4 of at most 8 groups")
    require(params["experts"] <= 32 * groups, "its router's groups have at most 32 experts")
    require(params["top_k"] <= 8, "its grouped router takes at most 8 routes")


def router_constants(tensors: Tensors, params: Params) -> dict[str, Any]:
    routing = params.get("routing", {})
    if routing.get("n_group", 0) > 1:
        groups, kept = routing["n_group"], routing["topk_group"]
    else:
        # DeepSeekV3 routing without groups, as in Kimi-K2 and GLM, has one: the launcher refuses none.
        groups = kept = 1 if "bias" in tensors else None
    return {"n_group": groups, "topk_group": kept, "routed_scaling_factor": routing.get("scale")}


def up_first(weights: Tensors, params: Params) -> Tensors:
    """FlashInfer's kernels read W13 as [up; gate]. Scales per tensor stay as they are."""
    by_row = {"w13", "b13"} if params["scheme"] == "fp8_tensor" else {"w13", "b13", "w13_scale"}
    return {name: swap_halves(t) if name in by_row and params["gated"] else t for name, t in weights.items()}


def accumulator_scales(weights: Tensors, params: Params) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns each expert's factors that dequantize the accumulators of the gate, of up, and of GEMM2."""
    experts = len(weights["w2"])
    if "x_scale" not in weights:
        ones = torch.ones(experts, dtype=torch.float32, device=weights["w2"].device)
        return ones, ones, ones
    suffix = "_scale2" if params["scheme"] == "nvfp4" else "_scale"
    first = weights[f"w13{suffix}"].reshape(experts, -1) * weights["x_scale"]
    return first[:, 0].contiguous(), first[:, -1].contiguous(), weights[f"w2{suffix}"] * weights["act_scale"]


def activation_constants(weights: Tensors, params: Params) -> dict[str, torch.Tensor]:
    """Returns those of alpha, beta and limit that the case sets, with a value for each expert."""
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
