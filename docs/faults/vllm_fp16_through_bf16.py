"""vLLM 0.36.0: in a float16 layer with FP8 or INT8 activations, Triton's GEMMs round to bfloat16.

TritonExperts.apply takes its compute type from the quantized input, not from the layer, and loses three bits.
"""

import torch
from vllm_common import FP8_CHANNEL, checkpoint, fp8_matrix, layer

tensors = checkpoint(lambda name, rows, cols: fp8_matrix(rows, cols, "weight_scale", (rows, 1)))
for backend in ("cutlass", "triton"):
    out = layer(backend, FP8_CHANNEL, tensors, dtype=torch.float16, top_k=1)()
    share = (out.bfloat16().half() == out).float().mean().item()
    print(f"{backend}: {share:.0%} of the float16 outputs are bfloat16 values")
