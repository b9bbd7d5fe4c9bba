"""vLLM 0.36.0: BatchedDeepGemmExperts' activation kernel can pick half the scale, and clip a group's peak.

It rounds the scale up to a power of two by ceil(log2(s)) in bfloat16, where a logarithm just above an integer
rounds down to it. The further the scale is from 1, the more is clipped.
"""

import torch
from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import (
    persistent_masked_m_silu_mul_quant,
)
from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

counts = torch.ones(1, dtype=torch.int32, device="cuda")
for peak in (452 * 2.0**5, 456 * 2.0**-10, 464 * 2.0**-20):
    z = torch.full((1, 1, 256), 64.0, dtype=torch.bfloat16, device="cuda")  # SiLU keeps a gate of 64
    z[..., 128:] = peak / 64
    form = DeepGemmQuantScaleFMT.FLOAT32_CEIL_UE8M0
    scale = persistent_masked_m_silu_mul_quant(z, counts, quant_scale_fmt=form)[1].item()
    print(f"a peak of {peak:.3g} is {peak / scale:.0f} times its scale; e4m3 ends at 448")
