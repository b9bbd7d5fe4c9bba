"""vLLM 0.36.0: some quantization methods take has_bias=True, and silently drop the checkpoint's biases.

They make no w13_bias or w2_bias, and RoutedExperts.load_weights skips a bias that has no parameter. This
shows compressed-tensors' FP8 method. Its MXFP8 method and ModelOpt's NVFP4 method do the same.
"""

import torch
from vllm_common import FP8_CHANNEL, checkpoint, fp8_matrix, layer

plain = checkpoint(lambda name, rows, cols: fp8_matrix(rows, cols, "weight_scale", (rows, 1)))
biases = checkpoint(lambda name, rows, cols: {"bias": torch.full((rows,), 100.0)})
without = layer("triton", FP8_CHANNEL, plain)()
biased = layer("triton", FP8_CHANNEL, plain | biases, has_bias=True)()
print("biases of 100 change nothing:", torch.equal(biased, without))
