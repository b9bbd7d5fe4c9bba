"""vLLM 0.36.0: with dynamic per-tensor FP8, a CUDA graph changes the results of BatchedTritonExperts.

In an eager call each expert's h gets a scale of its own. In a captured one all experts share one.
"""

import torch
from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import batched_moe_kernel_quantize_input

h = torch.ones(2, 4, 128, dtype=torch.bfloat16, device="cuda")
h[1] *= 3
counts = torch.tensor([4, 4], dtype=torch.int32, device="cuda")


def scales():
    return batched_moe_kernel_quantize_input(h, None, 4, 2, 128, counts, torch.float8_e4m3fn, False)[1]


print("eager:", scales().flatten().tolist())
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = scales()
graph.replay()
print("graph:", captured.flatten().tolist())
