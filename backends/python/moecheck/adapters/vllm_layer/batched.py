"""Drives the experts of low-latency expert parallelism on one device.

They take a block of rows for each expert, which a server gets from DeepEP or its like. vLLM's own stand-in,
BatchedPrepareAndFinalize, waits for the device, sums in 16 bits and ignores the expert map.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle import base as oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm.model_executor.layers.quantization.utils.humming import moe as humming

from moecheck.adapters._options import require
from moecheck.adapters.vllm_layer.spec import Spec

_BLOCK = 256  # a server's rows for each expert and rank, by default
_MOST_VALUES = 1 << 30  # in one buffer of all the blocks; a call holds several


def _rows_for(tokens: int) -> int:
    return max(-(-tokens // _BLOCK), 1) * _BLOCK


def fits(spec: Spec, tokens: int) -> bool:
    """Each expert's block has room for every token, so a large model's prefill would exhaust the memory."""
    experts = spec.experts // (spec.ranks if spec.expert_parallel else 1)
    return experts * _rows_for(tokens) * max(spec.hidden, 2 * spec.intermediate) <= _MOST_VALUES


class BatchedConfig(FusedMoEConfig):  # type: ignore[misc]
    @property
    def activation_format(self) -> Any:
        return modular_kernel.FusedMoEActivationFormat.BatchedExperts


class LocalDispatch(BatchedPrepareAndFinalize):  # type: ignore[misc]
    def post_init_setup(self, fused_experts: Any) -> None:
        # The scales of NVFP4 and MX come in each exchange's own layout.
        is_plain = fused_experts.expects_unquantized_inputs or not isinstance(fused_experts.quant_dtype, str)
        require(is_plain, f"the stand-in for the exchange sends no {fused_experts.quant_dtype} activations")
        self._experts = fused_experts

    def prepare(
        self,
        a1: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        num_experts: int,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> tuple[Any, ...]:
        # A server fixes this at start-up. Here the largest batch is not known beforehand.
        self._experts.max_num_tokens = self.max_num_tokens = _rows_for(len(a1))
        counts = self._assign_rows(topk_ids, expert_map)
        codes, scales = a1 * topk_weights.to(a1.dtype) if apply_router_weight_on_input else a1, None
        if not defer_input_quant and quant_config.quant_dtype is not None:
            layout = (quant_config.per_act_token_quant, quant_config.block_shape)
            codes, scales = moe_kernel_quantize_input(
                codes, quant_config.a1_scale, quant_config.quant_dtype, *layout
            )
            if quant_config.is_per_tensor:
                scales = scales.reshape(1, 1, 1).repeat(self.num_local_experts, 1, 1)
            else:
                scales = self._by_expert(scales)
        metadata = modular_kernel.ExpertTokensMetadata(expert_num_tokens=counts, expert_num_tokens_cpu=None)
        return self._by_expert(codes), scales, metadata, None, None

    def finalize(
        self,
        output: torch.Tensor,
        fused_expert_output: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> None:
        rows = fused_expert_output.flatten(0, 1)
        by_route = rows[self._rows.clamp(max=len(rows) - 1)].float()
        if not apply_router_weight_on_input:
            by_route = by_route * topk_weights[..., None]
        output.copy_(torch.where(self._rows[..., None] < len(rows), by_route, 0).sum(dim=1))

    def _assign_rows(self, ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
        """Gives each route a row, and counts each expert's. Routes to no local expert share a spare one."""
        experts, local = self.num_local_experts, ids.flatten().long()
        if expert_map is not None:
            local = torch.where(local < 0, -1, expert_map[local.clamp(min=0)].long())
        hits = local == torch.arange(experts, device=ids.device)[:, None]
        place = hits.cumsum(dim=1).gather(0, local.clamp(min=0)[None])[0] - 1
        spare = experts * self.max_num_tokens
        self._rows = torch.where(local < 0, spare, local * self.max_num_tokens + place).view_as(ids)
        return hits.sum(dim=1, dtype=torch.int32)

    def _by_expert(self, by_token: torch.Tensor) -> torch.Tensor:
        """Rows past an expert's count stay unwritten, as after a real exchange."""
        rows = by_token.new_empty((self.num_local_experts * self.max_num_tokens + 1, by_token.shape[1]))
        bits = torch.uint8 if by_token.element_size() == 1 else by_token.dtype  # torch cannot index FP8
        rows.view(bits)[self._rows] = by_token.view(bits)[:, None]
        return rows[:-1].view(self.num_local_experts, self.max_num_tokens, -1)


@contextlib.contextmanager
def dispatching_locally() -> Iterator[None]:
    """A kernel that is made in this block gets a LocalDispatch."""

    def make(moe: Any, **others: Any) -> LocalDispatch:
        return LocalDispatch(_BLOCK, moe.num_local_experts, num_dispatchers=1, rank=moe.ep_rank)

    name = "maybe_make_prepare_finalize"
    with mock.patch.object(oracle, name, make), mock.patch.object(humming, name, make):
        yield
