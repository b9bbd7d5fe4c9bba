"""The steps around a library that offers grouped GEMMs and no whole layer, in plain torch.

No step reads a value back from the device, so a layer built from them can be captured in a graph.
"""

from dataclasses import dataclass

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import SWIGLU, require_layer
from moecheck.adapters._routes import Routes, routes_of

_E4M3_MAX = 448.0


def require_unfused(tensors: Tensors, params: Params, schemes: tuple[str, ...], *options: str) -> None:
    options = ("ep", "shared=fused", "row_padding", *options)
    require_layer("this adapter", tensors, params, schemes=schemes, activations=SWIGLU, options=options)


def local_routes(tensors: Tensors, params: Params) -> Routes:
    return routes_of(tensors, params).on_this_rank(tensors)


@dataclass(frozen=True)
class RouteOrder:
    """The rows of a grouped GEMM: routes by expert. Route t·K + k is slot k of token t. All are int32."""

    route_of_row: torch.Tensor  # -1 in padding
    expert_of_row: torch.Tensor  # -1 in padding
    row_of_route: torch.Tensor  # -1 for a slot without an expert


@dataclass(frozen=True)
class SortedRoutes(RouteOrder):
    counts: torch.Tensor  # the routes of each expert
    end: torch.Tensor  # one element: the row after the last expert's padding


def sort_routes(routes: Routes, block: int) -> SortedRoutes:
    """Pads each expert's rows to a multiple of `block`. There are as many rows as any routing could need."""
    count, experts, device = routes.ids.numel(), routes.experts, routes.ids.device
    ids, order = routes.ids_with_spare().flatten().long().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(experts + 1, device=device))
    counts = starts.diff()
    padded = (counts + block - 1) // block * block
    ends = padded.cumsum(0)

    rows = torch.arange((count + min(count, experts) * (block - 1)) // block * block, device=device)
    expert = torch.searchsorted(ends, rows, right=True).clamp(max=experts - 1)
    place = rows - (ends - padded)[expert]
    is_route = place < counts[expert]
    route = torch.where(is_route, order[(starts[expert] + place).clamp(max=count - 1)], -1)
    # Padding goes to a spare first element.
    row_of_route = order.new_full((count + 1,), -1).scatter(0, route + 1, rows)[1:]
    parts = (route, torch.where(is_route, expert, -1), row_of_route, counts, ends[-1:])
    return SortedRoutes(*(part.int() for part in parts))


def swiglu(gate: torch.Tensor, up: torch.Tensor, params: Params) -> torch.Tensor:
    """Computes in float32, and rounds once."""
    g, u = gate.float(), up.float()
    if "limit" in params:
        g, u = g.clamp(max=params["limit"]), u.clamp(-params["limit"], params["limit"])
    h: torch.Tensor = g * torch.sigmoid(params["alpha"] * g) * (u + params["beta"])
    return h.to(gate.dtype)


def quantize_groups(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 codes, and a scale for each 128 values of a row: the quantizer `vllm_group`."""
    groups = values.float().unflatten(-1, (-1, 128))
    largest = groups.abs().amax(dim=-1).clamp(min=1e-10)
    # On a GPU, torch would replace a division by a number with a multiplication by its reciprocal.
    scales = largest / largest.new_full((1,), _E4M3_MAX)
    codes = (groups / scales[..., None]).clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)
    return codes.flatten(-2), scales


def combine(by_route: torch.Tensor, routes: Routes) -> torch.Tensor:
    """Each token's weighted sum in float32. The row of a slot without an expert may hold anything."""
    weighted = by_route.unflatten(0, routes.ids.shape).float() * routes.weights[..., None]
    return torch.where(routes.ids[..., None] < 0, 0, weighted).sum(dim=1).to(by_route.dtype)
