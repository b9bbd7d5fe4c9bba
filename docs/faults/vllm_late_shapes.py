"""vLLM 0.36.0: the oracles accept layers that the kernels cannot run, so loading or the first call fails.

They are DeepGEMM and INT4 emulation in float16; Marlin's FP8 and NVFP4 if the hidden size is no multiple of
64, and its FP8 if ungated experts need padding; and the OpenAI Triton experts if a GEMM has at most 128
columns. The layers in NVFP4 and with ungated experts were run only on a pretended H100.
"""

import torch
from vllm_common import (
    FP8_BLOCK,
    FP8_CHANNEL,
    INT4,
    MXFP4,
    NVFP4_A16,
    checkpoint,
    fp8_matrix,
    int4_matrix,
    layer,
    mxfp4_matrix,
    nvfp4_a16_matrix,
)


def by_block(name, rows, cols):
    return fp8_matrix(rows, cols, "weight_scale_inv", (rows // 128, cols // 128))


def by_channel(name, rows, cols):
    return fp8_matrix(rows, cols, "weight_scale", (rows, 1))


for backend, config, matrix, hidden, intermediate, dtype in (
    ("marlin", FP8_CHANNEL, by_channel, 272, 256, torch.bfloat16),
    ("marlin", NVFP4_A16, nvfp4_a16_matrix, 272, 256, torch.bfloat16),
    ("deep_gemm", FP8_BLOCK, by_block, 256, 256, torch.float16),
    ("emulation", INT4, int4_matrix, 256, 256, torch.float16),
    ("triton_unfused", MXFP4, mxfp4_matrix, 256, 64, torch.bfloat16),
):
    try:
        layer(backend, config, checkpoint(matrix, hidden, intermediate), hidden, intermediate, dtype)()
        outcome = "runs"
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
        outcome = f"{type(error).__name__}: {lines[-1] if lines else ''}"
    print(f"{backend}, {hidden=}, {intermediate=}, {dtype}: {outcome}")

# Marlin's FP8 loader pads the intermediate size as if there were a gate.
try:
    ungated = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
    layer("marlin", FP8_CHANNEL, {}, intermediate=928, **ungated)
    print("marlin, ungated, intermediate=928: loads")
except RuntimeError as error:
    print("marlin, ungated, intermediate=928:", error)
