"""The op `experts`: a batched experts class alone, on the rows that a low-latency exchange delivers."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel, utils
from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import BatchedDeepGemmExperts

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import require
from moecheck.adapters._rows import Rows, rows_of

_DISPATCHED_BLOCK = [128, 128]  # only then does vLLM ask DeepEP for FP8, whose scales come by column


@dataclass(frozen=True)
class Traits:
    """The traits of an experts class, as it was set up for a layer."""

    name: str
    scale_layouts: tuple[str, ...] = ()  # in which a server may give it scales; none if it takes 16-bit rows

    @staticmethod
    def of(experts: Any) -> "Traits":
        takes_codes = experts.quant_dtype is not None and not experts.expects_unquantized_inputs
        is_quantized_by_sender = experts.block_shape == _DISPATCHED_BLOCK
        layouts = {
            "rows": takes_codes,
            "columns": takes_codes and is_quantized_by_sender,
            "packed": takes_codes and experts.supports_packed_ue8m0_act_scales(),
        }
        return Traits(type(experts).__name__, tuple(name for name, is_taken in layouts.items() if is_taken))


def require_rows(traits: Traits, params: Params) -> None:
    if params.get("quantized_x"):
        layout = params.get("scale_layout", "rows")
        require(traits.scale_layouts, f"{traits.name} takes 16-bit rows")
        require(layout in traits.scale_layouts, f"no server gives {traits.name} scale_layout={layout} here")


def expected_rows(params: Params, capacity: int) -> int:
    return max(min(int(params["expected_rows"]), capacity), 1)


def run(routed: Any, tensors: Tensors, params: Params) -> torch.Tensor:
    """`routed` is a loaded layer's RoutedExperts."""
    kernel, counts, rows = routed.quant_method.moe_kernel, tensors["counts"], rows_of(tensors, params)
    experts, (local, capacity, hidden) = kernel.fused_experts, rows.values.shape
    if capacity == 0:
        return rows.values.new_empty(rows.values.shape, dtype=routed.params_dtype)
    rows = _as_received(rows, counts, experts, routed.moe_config.hidden_dim)
    expected = expected_rows(params, capacity)
    if isinstance(experts, BatchedDeepGemmExperts):
        rows = rows.in_whole_tiles()
        # A server estimates this from the sizes of all ranks' batches.
        experts.estimate_expected_m = lambda **sizes: expected
    experts.max_num_tokens = rows.values.shape[1]
    # The batched classes read only the shape of the routes, to choose their tiles.
    routes = torch.empty((local * expected, 1), device="meta")
    out: torch.Tensor = kernel.impl._fused_experts(
        in_dtype=routed.params_dtype,
        a1q=rows.values,
        a1q_scale=utils.normalize_batched_scales_shape(rows.scales, local),
        w1=routed.w13_weight,
        w2=routed.w2_weight,
        topk_weights=routes,
        topk_ids=routes,
        activation=routed.activation,
        global_num_experts=local,
        local_num_experts=local,
        expert_map=None,
        apply_router_weight_on_input=False,
        expert_tokens_meta=modular_kernel.ExpertTokensMetadata(counts, expert_num_tokens_cpu=None),
    )
    return out[:, :capacity, :hidden]


def _as_received(rows: Rows, counts: torch.Tensor, experts: Any, width: int) -> Rows:
    """vLLM pads a token to the kernel's width before the exchange, and quantizes 16-bit rows after it."""
    if rows.scales is not None:
        return rows
    x, config = rows.values, experts.quant_config
    if width != x.shape[2]:
        x = torch.nn.functional.pad(x, (0, width - x.shape[2]))
    if config.quant_dtype is None or experts.expects_unquantized_inputs:
        return Rows(x)
    flat, scale = x.flatten(0, 1), config.a1_scale
    if config.act_scale_is_tensor_wide(scale):
        scale = utils.masked_amax_scale(
            flat, config.quant_dtype, expert_num_tokens=counts, rows_per_expert=x.shape[1]
        )
    codes, scales = utils.moe_kernel_quantize_input(
        flat, scale, config.quant_dtype, config.per_act_token_quant, config.block_shape
    )
    return Rows(codes.view(x.shape), utils.normalize_batched_scales_shape(scales, len(x)))
