"""A case's weights as typed or dequantized tensors, for writing kernels. docs/ops.md has the formats.

None of this is used by the reference.
"""

from collections.abc import Mapping
from typing import Any

import torch

from moecheck._formats import FP8_WEIGHTS, INTEGER_GROUPS, formats_of

__all__ = ["dequantized", "formats_of", "typed"]

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4 = ("mxfp4", "nvfp4")
_INT4_ZERO = 8
_USUAL_BLOCK = 128


def typed(tensors: Mapping[str, torch.Tensor], params: Mapping[str, Any], name: str) -> torch.Tensor:
    """Views a weight or its block scale, such as "w13" or "w2_scale", in torch's dtype for its codes."""
    tensor, form = tensors[name], _format_of(params, name)
    if tensor.dtype != torch.uint8 or form == "int4":
        return tensor
    if name.endswith("_scale"):
        return tensor.view(torch.float8_e4m3fn if form == "nvfp4" else torch.float8_e8m0fnu)
    if form in _FP4:
        return tensor.view(torch.float4_e2m1fn_x2)
    fnuz = params.get("fnuz", False) and form in FP8_WEIGHTS
    return tensor.view(torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn)


def dequantized(
    tensors: Mapping[str, torch.Tensor], params: Mapping[str, Any], name: str, expert: int | None = None
) -> torch.Tensor:
    """Returns the float32 values of "w13", "w2", "shared_w13", "shared_w2" or gemm's "b".

    The weights must be in the canonical layout. With `expert`, which is an index on this rank, it returns
    only that expert's matrix.
    """
    names = (name, f"{name}_scale", f"{name}_scale2", f"{name}_zero")
    parts = {n: tensors[n] if expert is None else tensors[n][expert] for n in names if n in tensors}
    form = _format_of(params, name)
    values = _code_values(parts, params, name)
    if f"{name}_zero" in parts:
        values = values - _per_group(parts[f"{name}_zero"].float(), values)
    elif form == "int4":
        values = values - _INT4_ZERO
    if f"{name}_scale" in parts:
        values = values * _spread(parts[f"{name}_scale"], form, _block_size(params, name), values)
    if f"{name}_scale2" in parts:
        values = values * _per_row_group(parts[f"{name}_scale2"], values)
    return values


def _scheme_of(params: Mapping[str, Any], name: str) -> str:
    shared = params.get("shared_scheme") if name.startswith("shared_") else None
    return str(shared or params["scheme"])


def _format_of(params: Mapping[str, Any], name: str) -> str:
    return formats_of(_scheme_of(params, name)).weights


def _block_size(params: Mapping[str, Any], name: str) -> int:
    own = params.get("shared_group_size") if name.startswith("shared_") else None
    routed = params.get("group_size") if _scheme_of(params, name) == params["scheme"] else None
    return int(own or routed or _USUAL_BLOCK)


def _code_values(parts: Mapping[str, torch.Tensor], params: Mapping[str, Any], name: str) -> torch.Tensor:
    codes, form = parts[name], _format_of(params, name)
    if form not in (*_FP4, "int4"):
        return typed(parts, params, name).float()
    nibbles = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)
    if form == "int4":
        return nibbles.float()
    return torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)[nibbles.int()]


def _spread(scale: torch.Tensor, form: str, block: int, values: torch.Tensor) -> torch.Tensor:
    if form == "fp8_block":
        rows, cols = values.shape[-2:]
        return scale.repeat_interleave(block, -2)[..., :rows, :].repeat_interleave(block, -1)[..., :cols]
    if form == "nvfp4":
        return _per_group(scale.view(torch.float8_e4m3fn).float(), values)
    if form.startswith("mx"):
        return _per_group(torch.exp2(scale.double() - 127).float(), values)
    if form in INTEGER_GROUPS:
        return _per_group(scale.float(), values)
    return _per_row_group(scale, values)


def _per_group(groups: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return groups.repeat_interleave(values.shape[-1] // groups.shape[-1], -1)


def _per_row_group(scale: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Spreads one scale for a matrix, one each for its gate and up halves, or one for each row."""
    column = scale.reshape(*values.shape[:-2], -1, 1)
    return column.repeat_interleave(values.shape[-2] // column.shape[-2], -2)
