"""vLLM 0.36.0: the loader changes a checkpoint whose gate and up have different per-tensor scales.

In FP8 it quantizes one of them again under the other's scale. In NVFP4 it uses the gate's scale for both, and
logs a warning.
"""

import torch
from vllm_common import FP8_TENSOR, checkpoint, difference, fp8_matrix, layer

NVFP4 = {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 16}


def nvfp4_matrix(name, rows, cols):
    return {
        "weight": torch.randint(256, (rows, cols // 2), dtype=torch.uint8),
        "weight_scale": torch.ones(rows, cols // 16).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(2.0**-5),
        "input_scale": torch.tensor(1.0),
    }


fp8 = checkpoint(lambda name, rows, cols: fp8_matrix(rows, cols, "weight_scale", ()))
for label, config, tensors, scale in (
    ("FP8", FP8_TENSOR, fp8, "weight_scale"),
    ("NVFP4", NVFP4, checkpoint(nvfp4_matrix), "weight_scale_2"),
):
    # The layer is linear in up, and Marlin does not quantize activations.
    scaled = {name: t * 0.75 if name.endswith(f"up_proj.{scale}") else t for name, t in tensors.items()}
    whole, part = (layer("marlin", config, given)() for given in (tensors, scaled))
    print(
        f"{label}: with 3/4 of up's scale, the output is {difference(part, whole * 0.75)} off 3/4 of itself"
    )
