"""From what a kernel returns to the tensors that the harness expects."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from moecheck._dtypes import DTYPES, as_bytes, as_codes
from moecheck._worker.protocol import Refusal, Region


def poison_result(value: Any, poison: int) -> None:
    if isinstance(value, torch.Tensor) and value.is_contiguous():
        with torch.inference_mode():
            as_bytes(value.detach()).fill_(poison)


def by_name(returned: Any) -> Mapping[str, Any]:
    if isinstance(returned, Mapping):
        return {name: value for name, value in returned.items() if value is not None}
    return {} if returned is None else {"out": returned}


def conformed(value: Any, region: Region) -> torch.Tensor:
    """`value` in the region's type and shape, if that loses nothing."""
    if not isinstance(value, torch.Tensor):
        if not hasattr(value, "__dlpack__"):
            kind = type(value).__name__
            raise Refusal(
                "malformed", f"'{region.name}' is a {kind}: return a tensor, or a dict of them by name"
            )
        value = from_dlpack(value)
    tensor, dtype = as_codes(value.detach()), DTYPES[region.dtype]
    if not _fits(tensor, region) or not (tensor.dtype == dtype or _converts(tensor, dtype, region.name)):
        raise Refusal(
            "malformed",
            f"'{region.name}' is {value.dtype} {list(value.shape)}, and must be {dtype} {region.shape}",
        )
    return tensor.to(dtype).reshape(region.shape)


def _fits(tensor: torch.Tensor, region: Region) -> bool:
    if region.name == "out" or list(tensor.shape) == region.shape:
        return list(tensor.shape) == region.shape
    # A stage may have its routes as [T*K], and a scale may lack its axes of size 1.
    sizes = [size for size in tensor.shape if size != 1]
    merged = (
        [region.shape[0] * region.shape[1], *region.shape[2:]] if len(region.shape) == 3 else region.shape
    )
    return any(sizes == [size for size in shape if size != 1] for shape in (region.shape, merged))


def _converts(tensor: torch.Tensor, dtype: torch.dtype, name: str) -> bool:
    if dtype == torch.float32:
        return name != "out" and tensor.is_floating_point()
    is_index = dtype == torch.int32 and not tensor.is_floating_point()
    return is_index and torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
