"""vLLM's kernels for the steps around grouped GEMMs. They take far less time than those of `_unfused`."""

import importlib.util

import torch

from moecheck.adapters._options import require
from moecheck.adapters._routes import Routes
from moecheck.adapters._unfused import RouteOrder


def require_vllm() -> None:
    require(importlib.util.find_spec("vllm"), "this tactic runs vLLM's kernels, and vllm is not installed")


def sort_routes(routes: Routes, block: int) -> RouteOrder:
    """Pads each expert's rows to a multiple of `block`. The order of one expert's rows is left to chance."""
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    count, ids = routes.ids.numel(), routes.ids_with_spare().int().contiguous()
    # Padding holds the route `count`. Slots without an expert become the rows of one more.
    route, experts, _ = moe_align_block_size(
        ids, block, routes.experts + routes.has_gaps, pad_sorted_ids=True
    )
    route, experts = route.view(-1, block), experts[:, None]
    if routes.has_gaps:
        route = torch.where(experts == routes.experts, count, route)
    is_route = route < count
    rows = torch.arange(route.numel(), dtype=torch.int32, device=ids.device)
    return RouteOrder(
        route_of_row=torch.where(is_route, route, -1).flatten(),
        expert_of_row=torch.where(is_route, experts, -1).flatten(),
        row_of_route=rows.new_full((count + 1,), -1).scatter_(0, route.flatten().long(), rows)[:count],
    )


def quantize_groups(x: torch.Tensor, codes: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 codes, in `codes` if that is given, and a scale for each 128 values of a row."""
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    # A strided x would go to another quantizer, which rounds differently.
    codes, scales = per_token_group_quant_fp8(
        x.contiguous().flatten(0, -2), 128, out_q=codes, use_ue8m0=False
    )
    return codes.view(x.shape), scales.view(*x.shape[:-1], -1)


def silu_and_mul(z: torch.Tensor) -> torch.Tensor:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation

    h = z.new_empty((len(z), z.shape[1] // 2))
    apply_moe_activation(MoEActivation.SILU, h, z)
    return h


def combine(rows: torch.Tensor, routes: Routes, order: RouteOrder) -> torch.Tensor:
    from vllm.model_executor.layers.fused_moe.deep_gemm_utils import ep_gather

    out = rows.new_empty((len(routes.ids), rows.shape[1]))
    # It takes the slots of a token to be adjacent, whatever the strides say.
    slots = (routes.ids, routes.weights, order.row_of_route.view_as(routes.ids))
    ep_gather(rows, *(part.contiguous() for part in slots), expert_map=None, output_tensor=out)
    return out
