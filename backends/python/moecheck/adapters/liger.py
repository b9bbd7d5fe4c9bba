"""Liger's fused MoE, which is made for training: the forward pass of `LigerFusedMoEFunction`."""

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters._options import require_layer
from moecheck.adapters._routes import routes_of
from moecheck.adapters._weights import as_loaded


def _accept(tensors: Tensors, params: Params) -> None:
    require_layer(
        "LigerFusedMoEFunction",
        tensors,
        params,
        schemes=("bf16", "fp16"),
        activations=("silu",),
        options=("dtype=fp16", "shared=fused", "row_padding"),
    )


@backend(
    name="liger",
    requires=["liger_kernel.ops.fused_moe"],
    device="cuda",
    graphs=False,  # it reads the number of tiles back from the device
    empty_slots=False,  # it indexes its histogram with every id
    accept=_accept,
    prepare=as_loaded,
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> torch.Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    x, routes = tensors["x"], routes_of(tensors, params)
    if len(x) == 0:
        return torch.empty_like(x)
    ids = routes.ids.int()
    out: torch.Tensor = LigerFusedMoEFunction.apply(x, tensors["w13"], tensors["w2"], ids, routes.weights)
    return out
