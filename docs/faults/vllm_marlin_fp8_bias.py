"""vLLM 0.36.0: Marlin's FP8 experts take biases, and add them to the wrong columns.

prepare_fp8_moe_layer_for_marlin does not pass them through marlin_permute_bias, as the INT4 path does.
"""

import torch
from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_bias
from vllm_common import FP8_BLOCK, checkpoint, difference, fp8_matrix, layer


def matrix(name, rows, cols):
    return {**fp8_matrix(rows, cols, "weight_scale_inv", (2, 2)), "bias": torch.randn(rows).bfloat16()}


tensors = checkpoint(matrix)
permuted = {name: marlin_permute_bias(t) if name.endswith("bias") else t for name, t in tensors.items()}
triton = layer("triton", FP8_BLOCK, tensors, has_bias=True)()
for label, given in (("as loaded", tensors), ("permuted first", permuted)):
    marlin = layer("marlin", FP8_BLOCK, given, has_bias=True)()
    print(f"biases {label}: Marlin differs from Triton by {difference(marlin, triton)}")
