"""vLLM 0.36.0: with per-token or per-tensor FP8, a call with no tokens leaves a CUDA error pending.

The quantizer launches a grid of no blocks, before the modular kernel returns early. The next launch gets the
error.
"""

import torch
from vllm_common import FP8_CHANNEL, checkpoint, fp8_matrix, layer

tensors = checkpoint(lambda name, rows, cols: fp8_matrix(rows, cols, "weight_scale", (rows, 1)))
run = layer("cutlass", FP8_CHANNEL, tensors)
run(tokens=16)
try:
    run(tokens=0)
    torch.ones(1, device="cuda").add_(1).item()
    print("no error")
except RuntimeError as error:
    print("after a call with no tokens:", str(error).splitlines()[0])
