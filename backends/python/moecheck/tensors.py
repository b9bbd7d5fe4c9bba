"""A case's weights as typed or dequantized tensors, for writing kernels. docs/ops.md has the formats.

None of this is used by the reference.
"""

from collections.abc import Mapping
from typing import Any

import torch

__all__ = ["dequantized", "typed"]

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_SCHEMES = ("mxfp4", "mxfp4_a8", "mxfp4_a16", "nvfp4")
_INT4_ZERO = 8


def typed(tensors: Mapping[str, torch.Tensor], params: Mapping[str, Any], name: str) -> torch.Tensor:
    """A view of a weight or its block scale, such as "w13" or "w2_scale", in torch's dtype for its codes."""
    tensor, scheme = tensors[name], _scheme_of(params, name)
    if tensor.dtype != torch.uint8 or scheme == "int4_a16":
        return tensor
    if name.endswith("_scale"):
        return tensor.view(torch.float8_e4m3fn if scheme == "nvfp4" else torch.float8_e8m0fnu)
    if scheme in _FP4_SCHEMES:
        return tensor.view(torch.float4_e2m1fn_x2)
    fnuz = params.get("fnuz", False) and scheme.startswith("fp8_")
    return tensor.view(torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn)


def dequantized(
    tensors: Mapping[str, torch.Tensor], params: Mapping[str, Any], name: str, expert: int | None = None
) -> torch.Tensor:
    """The float32 values of "w13", "w2", "shared_w13", "shared_w2" or gemm's "b", in the canonical layout.

    With `expert`, an index on this rank, only that expert's matrix.
    """
    names = (name, f"{name}_scale", f"{name}_scale2", f"{name}_zero")
    parts = {n: tensors[n] if expert is None else tensors[n][expert] for n in names if n in tensors}
    scheme = _scheme_of(params, name)
    values = _code_values(parts, params, name)
    if f"{name}_zero" in parts:
        values = values - _per_group(parts[f"{name}_zero"].float(), values)
    elif scheme == "int4_a16":
        values = values - _INT4_ZERO
    if f"{name}_scale" in parts:
        values = values * _spread(parts[f"{name}_scale"], scheme, values)
    if f"{name}_scale2" in parts:
        values = values * _per_row_group(parts[f"{name}_scale2"], values)
    return values


def _scheme_of(params: Mapping[str, Any], name: str) -> str:
    shared = params.get("shared_scheme") if name.startswith("shared_") else None
    return str(shared or params["scheme"])


def _code_values(parts: Mapping[str, torch.Tensor], params: Mapping[str, Any], name: str) -> torch.Tensor:
    codes, scheme = parts[name], _scheme_of(params, name)
    if scheme not in (*_FP4_SCHEMES, "int4_a16"):
        return typed(parts, params, name).float()
    nibbles = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)
    if scheme == "int4_a16":
        return nibbles.float()
    return torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)[nibbles.int()]


def _spread(scale: torch.Tensor, scheme: str, values: torch.Tensor) -> torch.Tensor:
    if scheme == "fp8_block":
        rows, cols = values.shape[-2:]
        return scale.repeat_interleave(128, -2)[..., :rows, :].repeat_interleave(128, -1)[..., :cols]
    if scheme == "nvfp4":
        return _per_group(scale.view(torch.float8_e4m3fn).float(), values)
    if scheme.startswith("mx"):
        return _per_group(torch.exp2(scale.double() - 127).float(), values)
    if scheme == "int4_a16":
        return _per_group(scale.float(), values)
    return _per_row_group(scale, values)


def _per_group(groups: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return groups.repeat_interleave(values.shape[-1] // groups.shape[-1], -1)


def _per_row_group(scale: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """One scale for a matrix, one each for its gate and up halves, or one for each row."""
    column = scale.reshape(*values.shape[:-2], -1, 1)
    return column.repeat_interleave(values.shape[-2] // column.shape[-2], -2)
