"""FlashInfer's `MoELayer`, with each of its back ends as a tactic. See docs/adapters.md."""

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters._weights import router_weights
from moecheck.adapters.flashinfer_layer import rehearsal
from moecheck.adapters.flashinfer_layer.layer import Layer


def _prepare(weights: Tensors, params: Params) -> Tensors:
    return {"layer": Layer(weights, params), **router_weights(weights)}


@backend(
    name="flashinfer-layer",
    requires=["flashinfer.fused_moe.layer"],
    device="cuda",
    accept=rehearsal.profile_or_refusal,
    repeated_slots=False,
    prepare=_prepare,
    tactics=rehearsal.offered_tactics,
    profile=rehearsal.profile_or_refusal,
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> torch.Tensor:
    layer: Layer = tensors["layer"]
    return layer(tensors, params)
