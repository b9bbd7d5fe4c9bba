"""Gives a checkpoint's tensors to a back end's own `prepare_weights`, so that no value changes.

Some take codes and scales. Most take bf16 weights and quantize them: MX weights come through that as they
were, and for the other formats the checkpoint's codes take the place of the quantizer's result.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import require
from moecheck.adapters._weights import swap_halves, with_fused_shared
from moecheck.adapters.flashinfer_layer.backends import Backend, device
from moecheck.tensors import dequantized, typed

# A config with one method for each format has these, by the format of the weights.
_METHODS = {
    "BF16": "prepare_bf16_weights",
    "FP16": "prepare_fp16_weights",
    "FP8PerTensor": "prepare_fp8_per_tensor_weights",
    "DeepSeekFp8": "prepare_deepseek_fp8_weights",
}
_WEIGHT_ONLY_METHODS = {
    "FP8PerTensor": "prepare_fp8_weight_only_weights",
    **{name: f"prepare_{name.lower()}_weight_only_weights" for name in ("MXFP4", "MXINT4", "NVFP4")},
}
# What each of their parameters takes. A name that is not here stands for a layout that we do not know.
_PARAMETERS = {
    **dict.fromkeys(("w1", "w1_bf16", "w1_fp4", "w1_fp8", "w13_weight"), "w1"),
    **dict.fromkeys(("w1_scale", "w1_block_scale", "w13_weight_sf"), "w1_scale"),
    **dict.fromkeys(("w2", "w2_bf16", "w2_fp4", "w2_fp8", "w2_weight", "w2_packed"), "w2"),
    **dict.fromkeys(("w2_scale", "w2_block_scale", "w2_weight_sf"), "w2_scale"),
    "w1_global_scale": "w1_scale2",
    "w2_global_scale": "w2_scale2",
    "w13_packed": "w13",
    "w13_scale": "w13_scale",
    "w1_input_scale": "x_scale",
    "w2_input_scale": "act_scale",
}
_STATIC_SCALES = ("hidden_states_scale_global", "w1_input_scale")
# The functions of flashinfer.fused_moe.prepare that turn a stack of matrices into codes and scales.
_QUANTIZERS = {
    "fp8_tensor": "_quantize_fp8_per_expert",
    "fp8_block": "_deepseek_fp8_quantize_weights",
    "int4_a16": "_mxint4_quantize",
}


def takes_expert_map(backend: Backend) -> bool:
    return "expert_map" in inspect.signature(_method_of(backend)).parameters


def require_loadable(backend: Backend, weights: Tensors, params: Params) -> None:
    """Needs only the weights' names."""
    if backend.weight_only:
        return
    require(params["scheme"] != "nvfp4", "its prepare_weights fixes NVFP4's global scales at 1")
    if params["scheme"] == "fp8_tensor":
        is_static = any(name in inspect.signature(_method_of(backend)).parameters for name in _STATIC_SCALES)
        wanted = "static" if is_static else "dynamic"
        require(is_static == ("x_scale" in weights), f"{backend.name} needs scales={wanted}")


def view_of(backend: Backend, weights: Tensors, params: Params, activation: Any) -> Any:
    """What `MoEWeightPack` holds for this back end."""
    from flashinfer.fused_moe import api, prepare

    require_loadable(backend, weights, params)
    scheme, config = params["scheme"], backend.owner_of_weights.config
    if scheme == "fp8_block" and hasattr(config, "from_trtllm_view"):
        view = view_of(
            dataclasses.replace(backend, config=api.TrtllmFp8BlockConfig()), weights, params, activation
        )
        return config.from_trtllm_view(view, quant=backend.quant, activation=activation)

    method, checkpoint = _method_of(backend), _checkpoint(weights, params)
    settings = _settings(backend, checkpoint, params, activation)
    taken = {_PARAMETERS.get(name) for name in inspect.signature(method).parameters}
    if "w2_scale" not in checkpoint or "w2_scale" in taken:
        return _call(method, checkpoint, settings)
    if scheme.startswith("mx"):
        return _call(method, _in_bf16(weights, params), settings)

    refusal = f"{backend.name} takes no weights that are quantized already"
    require(scheme in _QUANTIZERS, refusal)
    is_per_tensor = scheme == "fp8_tensor"  # that quantizer returns what it multiplies by
    results = [
        (checkpoint[name], checkpoint[f"{name}_scale"] ** (-1 if is_per_tensor else 1))
        for name in ("w1", "w2")
    ]
    with mock.patch.object(prepare, _QUANTIZERS[scheme], side_effect=results) as quantizer:
        view = _call(method, _placeholders(checkpoint, params), settings)
    require(quantizer.call_count == len(results), refusal)
    return view


def _method_of(backend: Backend) -> Callable[..., Any]:
    config, quant = backend.owner_of_weights.config, backend.quant
    is_weight_only = quant.activation is quant.output and quant.weight is not quant.output
    names = [(_WEIGHT_ONLY_METHODS if is_weight_only else _METHODS).get(quant.weight.name, "")]
    names += ["prepare_quantized_weights"] if quant.weight.name == "FP8PerTensor" else []
    methods = [getattr(config, name) for name in (*names, "prepare_weights") if hasattr(config, name)]
    require(methods, f"{backend.name} has no prepare_weights")
    method: Callable[..., Any] = methods[0]
    return method


def _checkpoint(weights: Tensors, params: Params) -> Tensors:
    """Each tensor in its own dtype. Those of "w1" are those of "w13" with the up rows first."""
    tensors = with_fused_shared(weights, params)
    if params["scheme"] == "int4_a16":
        tensors |= {name: tensors[name] ^ 0x88 for name in ("w13", "w2")}  # to two's complement
    for name in ("w13", "w13_scale", "w13_scale2"):
        if name in tensors:
            has_halves = params["gated"] and tensors[name].dim() > 1
            tensors[name.replace("w13", "w1")] = swap_halves(tensors[name]) if has_halves else tensors[name]
    # It takes FP4 codes as bytes.
    names = ["w1_scale", "w2_scale"] + ([] if "4" in params["scheme"] else ["w1", "w2"])
    return tensors | {name: typed(tensors, params, name) for name in names if name in tensors}


def _settings(backend: Backend, checkpoint: Tensors, params: Params, activation: Any) -> dict[str, Any]:
    settings = {
        "quant": backend.quant,
        "num_local_experts": len(checkpoint["w2"]),
        "hidden_size": params["hidden"],
        "intermediate_size": params["intermediate"],
        "activation": activation,
        "device": device(),
    }
    if "expert_map" in checkpoint:
        settings["expert_map"] = checkpoint["expert_map"][: params["experts"]]
    if "x_scale" in checkpoint:
        settings["hidden_states_scale_global"] = checkpoint["x_scale"].reciprocal()
        settings["intermediate_scale_global"] = checkpoint["act_scale"].reciprocal()
    return settings


def _call(method: Callable[..., Any], tensors: Tensors, settings: dict[str, Any]) -> Any:
    arguments = {}
    for name, parameter in inspect.signature(method).parameters.items():
        if name in settings:
            arguments[name] = settings[name]
        elif _PARAMETERS.get(name) in tensors:
            arguments[name] = tensors[_PARAMETERS[name]]
        else:
            has_default = parameter.default is not parameter.empty
            require(has_default, f"{method.__qualname__} takes {name} in a layout of its own")
    if "w13_packed" in arguments:
        arguments = {name: tensor.view(torch.uint8) for name, tensor in arguments.items()}
    return method(**arguments)


def _in_bf16(weights: Tensors, params: Params) -> Tensors:
    """MX weights. A scale that is a power of two, rounded up, finds codes of the same values again."""
    weights = with_fused_shared(weights, params)

    def matrix(name: str, expert: int) -> torch.Tensor:
        values = dequantized(weights, params, name, expert)
        require(
            torch.equal(values.bfloat16().float(), values), "it takes bf16 weights, which cannot hold these"
        )
        return values.bfloat16()

    w13, w2 = (torch.stack([matrix(name, e) for e in range(len(weights[name]))]) for name in ("w13", "w2"))
    return {"w1": swap_halves(w13) if params["gated"] else w13, "w2": w2}


def _placeholders(checkpoint: Tensors, params: Params) -> Tensors:
    """FlashInfer reads only the shapes of these tensors."""
    columns = {"w1": params["hidden"], "w2": params["intermediate"]}
    return {
        name: checkpoint[name].new_zeros((*checkpoint[name].shape[:2], size), dtype=torch.bfloat16)
        for name, size in columns.items()
    }
