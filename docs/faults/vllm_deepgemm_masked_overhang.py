"""DeepGEMM 2.9.4 in vLLM 0.36.0: the masked GEMM can write over the next expert's rows.

On Hopper it stores whole tiles of 64 or 128 rows into one matrix of all the blocks, and takes blocks of any
height.
"""

import torch
from vllm.third_party import deep_gemm

experts, width = 256, 256
weights = torch.randn(experts, width, width, device="cuda").bfloat16()
for capacity in (128, 40):
    x = torch.randn(experts, capacity, width, device="cuda").bfloat16()
    counts, out = torch.full((experts,), capacity, dtype=torch.int32, device="cuda"), torch.zeros_like(x)
    deep_gemm.m_grouped_bf16_gemm_nt_masked(x, weights, out, counts, expected_m=40, compiled_dims="")
    expected = x.float() @ weights.float().mT
    wrong = (out - expected).norm(dim=2) > 0.1 * expected.norm(dim=2)
    print(f"blocks of {capacity} rows: {int(wrong.sum())} of {wrong.numel()} rows are wrong")
