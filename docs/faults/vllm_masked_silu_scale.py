"""vLLM 0.36.0: under VLLM_USE_DEEP_GEMM_E8M0=0, the masked SiLU kernel stores another scale than it applies.

It multiplies by the scale's reciprocal rounded to bfloat16, and rounds the product to bfloat16 before FP8. So
a code may not be the one nearest to h over the stored scale.
"""

import torch
from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import (
    persistent_masked_m_silu_mul_quant,
)

torch.manual_seed(0)
h = torch.randn(1, 512, 128, device="cuda").bfloat16()
z = torch.cat((torch.full_like(h, 64), h / 64), dim=2)  # SiLU keeps a gate of 64
codes, scales = persistent_masked_m_silu_mul_quant(z, torch.tensor([512], device="cuda"))
nearest = (h / scales).clamp(-448, 448).to(codes.dtype)
print(f"{(codes.float() != nearest.float()).float().mean():.1%} of the codes are not the nearest")
