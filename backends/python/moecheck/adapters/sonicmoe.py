"""SonicMoE's layer for given routes, in its inference mode."""

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters._options import require, require_layer
from moecheck.adapters._routes import routes_of
from moecheck.adapters._weights import interleave_halves, with_fused_shared


def _accept(tensors: Tensors, params: Params) -> None:
    require_layer(
        "moe_general_routing_inputs",
        tensors,
        params,
        schemes=["bf16"],
        activations=["silu"],
        options=["shared=fused", "row_padding", "expert_bias"],
    )
    require(torch.cuda.get_device_capability()[0] >= 9, "it needs compute capability 9 or later")
    require(params["hidden"] % 8 == params["intermediate"] % 8 == 0, "its rows must be multiples of 16 bytes")
    require(("b13" in tensors) == ("b2" in tensors), "it takes both biases or neither")


def _prepare(weights: Tensors, params: Params) -> Tensors:
    """SonicMoE wants gate and up interleaved, and views with the expert as their last axis."""
    ready = with_fused_shared(weights, params)
    for name in ready.keys() & {"w13", "b13"}:
        ready[name] = interleave_halves(ready[name])
    return ready | {name: ready[name].permute(1, 2, 0) for name in ("w13", "w2")}


@backend(
    name="sonicmoe",
    requires=["sonicmoe"],
    device="cuda",
    accept=_accept,
    prepare=_prepare,
    empty_slots=False,
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> torch.Tensor:
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    x, routes = tensors["x"].contiguous(), routes_of(tensors, params)
    require(not routes.has_gaps, "every route must have an expert")
    if len(x) == 0:
        return torch.empty_like(x)
    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None].expand_as(routes.ids)
    out: torch.Tensor = moe_general_routing_inputs(
        x,
        *(column.contiguous().flatten() for column in (routes.weights, tokens, routes.ids.int())),
        tensors["w13"],
        tensors.get("b13"),
        tensors["w2"],
        tensors.get("b2"),
        routes.experts,
        stream_id=0,  # which it does not read
        activation_type=ActivationType.SWIGLU,
        is_inference_mode_enabled=True,
    )[0]
    return out
