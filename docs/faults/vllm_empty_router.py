"""vLLM 0.36.0: the softmax router with a selection bias fails on a call with no tokens.

topk_softmax launches a grid of no blocks. The router without a bias skips the kernel.
"""

import torch
from vllm_common import checkpoint, layer

tensors = checkpoint(lambda name, rows, cols: {"weight": torch.randn(rows, cols)})
for name, bias in (("no bias", None), ("a bias", torch.zeros(4, device="cuda"))):
    run = layer("triton", None, tensors, e_score_correction_bias=bias)
    try:
        run(tokens=0)
        print(f"{name}: no error")
    except RuntimeError as error:
        print(f"{name}:", str(error).splitlines()[0])
