"""Profile fields of the kernels that vLLM 0.36.0 runs between grouped GEMMs, as they compute on Hopper."""

import importlib.metadata
import math
from typing import Any

import torch

_BF16_STEPS = 128  # in a binade


def is_known_triton() -> bool:
    """Another release may compile the same source to other last bits, so nothing is declared for it."""
    try:
        return importlib.metadata.version("triton").startswith("3.6.")
    except importlib.metadata.PackageNotFoundError:
        return False


def keeps_limit(limit: float | None, dtype: torch.dtype) -> bool:
    """vLLM's kernels round a clamp to the layer's dtype, for which a profile has no field."""
    return limit is None or torch.tensor(limit).to(dtype).item() == limit


def group_quantizer(*, power_of_two: bool) -> str:
    """per_token_group_quant_fp8, on contiguous rows."""
    return "vllm_group_ue8m0" if power_of_two else "sglang_group_triton"


def column_major_silu() -> dict[str, Any]:
    """silu_mul_per_token_group_quant_fp8_colmajor, with float32 scales."""
    return {"act_math": "divide_full(g, 1 + fast_expf(-a))", "act_quant": "sglang_group_v2/multiplier=rcp(s)"}


def masked_silu() -> dict[str, Any]:
    """persistent_masked_m_silu_mul_quant, with powers of two for scales."""
    floor = 110 * 2.0**-40  # 1e-10 in bfloat16
    scale = f"bf16(a*bf16(1/M))*(1{_lost_by_logarithm()})"
    return {
        "act_math": "divide_approx(g, 1 + expf(-a))",
        "act_quant": f"amax_floor={floor:.9g}/scale={scale}/pow2=up",
    }


def _lost_by_logarithm() -> str:
    """It takes ceil(log2 s) in bfloat16, where a logarithm just above an integer n rounds down to it.

    So the first few values of s above 2^n count as 2^n: more of them, each time that |n| passes a power of
    two. These terms shrink s by as much, each from such an n on.
    """
    terms, steps_before = [], 0
    for power in (4, 8, 16, 32, 64):
        steps = math.floor((2 ** (power / 2 / _BF16_STEPS) - 1) * _BF16_STEPS)
        shrink = 1 / (1 + (steps + 0.5) / _BF16_STEPS)
        before = 1 / (1 + (steps_before + 0.5) / _BF16_STEPS) if steps_before else 1
        above, below = 448 * 2 ** (power - 0.5), 448 * 2 ** (-power - 0.5)
        terms.append(f"-{before - shrink:.4f}*max(0,min(1,9*max(a*{1 / above:.3g}-1,1-a*{1 / below:.3g})))")
        steps_before = steps
    return "".join(terms)
