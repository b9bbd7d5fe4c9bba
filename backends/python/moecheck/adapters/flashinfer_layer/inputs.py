"""From a case's x and routing to FlashInfer's `MoEActivationPack`."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import require
from moecheck.adapters._routes import logits_of, routes_of
from moecheck.adapters.flashinfer_layer.backends import Backend

# The config whose `prepare_activations` gives each format as all back ends take it.
_ENCODERS = {
    "FP8PerTensor": "TrtllmFp8PerTensorConfig",
    "DeepSeekFp8": "TrtllmFp8BlockConfig",
    "MXFP8": "TrtllmFp8BlockConfig",
}


def is_quantized_by_caller(backend: Backend) -> bool:
    """Otherwise it takes x as it is, and quantizes it itself if the scheme says so."""
    activation = backend.quant.activation.name
    if backend.family == "FrostLowLatency":
        return activation in ("FP8PerTensor", "MXFP8")
    return activation in _ENCODERS and hasattr(backend.owner_of_weights.config, "prepare_activations")


def routing_mode(pool: Sequence[Backend], params: Params) -> Any:
    from flashinfer.tllm_enums import RoutingInputMode as Mode

    modes = {mode for backend in pool for mode in backend.runner_class.supported_routing_modes}
    if "routing" in params:
        require(Mode.FromLogits in modes, f"{pool[0].name} does not route; use route=given")
        return Mode.FromLogits
    return Mode.PackedPrecomputed if Mode.PackedPrecomputed in modes else Mode.UnpackedPrecomputed


def activation_pack(
    pool: Sequence[Backend], tensors: Tensors, params: Params, x_multiplier: torch.Tensor | None
) -> Any:
    from flashinfer.fused_moe.api import MoEActivationPack

    mode = routing_mode(pool, params)
    x, scales = _encoded(pool[0], tensors["x"], x_multiplier)
    if "routing" in params:
        logits, bias = logits_of(tensors, params), tensors.get("bias")
        return MoEActivationPack(x, scales, routing_input_mode=mode, routing_logits=logits, routing_bias=bias)
    # A back end adds the shared expert's route itself, unless the ranks divide the tokens among them.
    adds_route = params.get("shared_fused") and params.get("ep_size", 1) > 1
    routes = routes_of(tensors, {**params, "shared_fused": adds_route})
    for backend in pool if routes.has_gaps else ():
        require(backend.skips_empty_slots, f"{backend.name} defines nothing for a slot without an expert")
    return MoEActivationPack(x, scales, routes.ids.int(), routes.weights, routing_input_mode=mode)


def _encoded(
    backend: Backend, x: torch.Tensor, multiplier: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    from flashinfer.fused_moe import api

    if not is_quantized_by_caller(backend):
        return x, None
    config, quant = backend.owner_of_weights.config, backend.quant
    # CuteDslConfig's own is only for MXFP8 weights.
    if backend.family in ("FrostLowLatency", "CuteDsl"):
        on_fp4 = quant.weight.name == "MXFP4"
        config = getattr(api, "TrtllmFp4Config" if on_fp4 else _ENCODERS[quant.activation.name])
    offered = {"quant": quant, "hidden_states_scale_global": multiplier}
    taken = inspect.signature(config.prepare_activations).parameters
    codes, scales = config.prepare_activations(x, **{name: offered[name] for name in offered.keys() & taken})
    return codes, scales
