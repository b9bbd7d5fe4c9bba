"""How some of vLLM's experts classes compute on Hopper. With the loader's steps, that fixes their bits."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe import try_get_optimal_moe_config
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from moecheck.adapters import _vllm_arithmetic
from moecheck.adapters.vllm_layer.spec import SIXTEEN_BIT, Spec

_WGMMA_ROWS = 64  # Triton gives shorter tiles to the older instruction
_MOST_SWAPPED_ROWS = 64  # up to so many, CUTLASS takes the weights for its first operand
_SILU = {
    "act_math": "g / (1 + expf(-a))",
    "round": ["gemm1", "act_fn", "act", "gemm2", "out"],
    "epilogue": [],
}


def of_masked_rows(spec: Spec, experts_class: str, capacity: int) -> dict[str, Any]:
    """Returns the class's profile on masked rows, which is empty where it is not known."""
    if not _is_plain_on_hopper(spec):
        return {}
    match experts_class:
        case "BatchedTritonExperts" if _vllm_arithmetic.is_known_triton():
            return _triton(spec, capacity)
        case "BatchedDeepGemmExperts" if is_deep_gemm_e8m0_used():
            fields = {"unit": "sm90_wgmma_fp8", "scaling": "block_product", "x_quant": _group_quantizer()}
            return _SILU | fields | _vllm_arithmetic.masked_silu()
        case "CutlassBatchedExpertsFp8" if spec.scheme == "fp8_channel":
            return _cutlass(is_swapped=spec.experts * capacity <= _MOST_SWAPPED_ROWS)
        case _:
            return {}


def of_layer(spec: Spec, experts_class: str) -> dict[str, Any]:
    """`check` finds the other classes' profiles, but its probes cannot see through this one's loader."""
    is_known = experts_class == "CutlassExpertsW4A8Fp8" and _is_plain_on_hopper(spec)
    is_plain_sum = not (spec.weight_on_input or spec.zero_experts or spec.routed_scale != 1)
    return _cutlass(is_swapped=True) | {"combine": "f32_fma"} if is_known and is_plain_sum else {}


def _is_plain_on_hopper(spec: Spec) -> bool:
    activation = dict(spec.activation)
    is_silu = activation["activation"] == "silu"
    is_silu = is_silu and _vllm_arithmetic.keeps_limit(activation["swiglu_limit"], spec.dtype)
    is_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
    return is_silu and is_hopper and not spec.expert_bias


def _cutlass(*, is_swapped: bool) -> dict[str, Any]:
    """Its epilogue takes the second operand's scale first. Swapped, that is the tokens'."""
    order = {"scaling": "tensor", "epilogue": ["sa", "sw"]} if is_swapped else {"scaling": "row"}
    return _SILU | _quantizers("vllm_token") | {"unit": "sm90_wgmma_fp8", **order}


def _triton(spec: Spec, capacity: int) -> dict[str, Any]:
    if spec.scheme in SIXTEEN_BIT:
        return _SILU | _quantizers("default") | {"unit": "sm90", "scaling": "none"}
    if spec.scheme not in ("fp8_block", "fp8_channel") or spec.dtype != torch.bfloat16:
        return {}
    block = [spec.group_size or 128] * 2 if spec.scheme == "fp8_block" else None
    shapes = (
        (spec.experts, 2 * spec.intermediate, spec.hidden),
        (spec.experts, spec.hidden, spec.intermediate),
    )
    tiles = try_get_optimal_moe_config(*shapes, 1, "fp8_w8a8", capacity, block_shape=block)
    unit = {"unit": "sm90_wgmma_fp8" if tiles["BLOCK_SIZE_M"] >= _WGMMA_ROWS else "sm90_widened_fp8"}
    if block is None:
        return _SILU | unit | _quantizers("vllm_token") | {"scaling": "tensor", "epilogue": ["sa", "sw"]}
    pieces = {"scaling": "block", "interval": min(tiles["BLOCK_SIZE_K"], block[1])}
    return _SILU | unit | _quantizers(_group_quantizer()) | pieces


def _group_quantizer() -> str:
    return _vllm_arithmetic.group_quantizer(power_of_two=is_deep_gemm_e8m0_used())


def _quantizers(variant: str) -> dict[str, Any]:
    return {"x_quant": variant, "act_quant": variant}
