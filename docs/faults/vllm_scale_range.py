"""vLLM 0.36.0: two loaders change 4-bit weights whose block scale is far below another one.

Humming 0.1.20 with FP8 activations raises MXFP4 scales to 2^-11 of their row's largest, and rounds the codes
again. Marlin makes NVFP4 scales 0 that are more than about 2^15 below the largest of all experts. Below, one
block of each row of w2 holds zeros, so its scale should not matter.
"""

import torch
from vllm_common import NVFP4_A16, checkpoint, compressed_tensors, difference, layer

GROUPS = {"type": "float", "strategy": "group"}
MXFP4_FP8 = compressed_tensors(
    "mxfp4-pack-quantized",
    {**GROUPS, "num_bits": 4, "group_size": 32},
    {**GROUPS, "num_bits": 8, "group_size": 128, "dynamic": True},
)


def matrices(is_mx, bits):
    """Each block's scale is 2^-8, but for that of the zeros, which is 2^bits times as large."""

    def matrix(name, rows, cols):
        codes = torch.randint(256, (rows, cols // 2), dtype=torch.uint8)
        exponents = torch.full((rows, cols // (32 if is_mx else 16)), -8)
        if name == "down_proj":
            codes[:, :16] = 0
            exponents[:, 0] += bits
        if is_mx:
            return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}
        scales = exponents.exp2().to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(1.0)}

    torch.manual_seed(0)
    return checkpoint(matrix)


for backend, config in (("humming", MXFP4_FP8), ("marlin", NVFP4_A16)):
    outputs = {bits: layer(backend, config, matrices(config is MXFP4_FP8, bits))() for bits in (0, 8, 13, 16)}
    for bits in (8, 13, 16):
        print(
            f"{backend}, zeros under 2^{bits} times the scale: off by {difference(outputs[bits], outputs[0])}"
        )
