"""torch dtypes by the names that safetensors and the worker protocol give them."""

import torch

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (16, 32, 64) if hasattr(torch, f"uint{bits}")},
}


def as_codes(tensor: torch.Tensor) -> torch.Tensor:
    """FP8, FP4 and e8m0 tensors as the uint8 that moecheck uses for them; any other as it is."""
    is_code = tensor.dtype.is_floating_point and tensor.element_size() == 1
    return tensor.view(torch.uint8) if is_code else tensor


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view if the tensor is contiguous, else a copy."""
    if tensor.numel() == 0:
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
