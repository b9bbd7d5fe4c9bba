"""From what a kernel returns to the tensors that the harness expects."""

from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.dlpack import from_dlpack

from moecheck._dtypes import DTYPES, as_bytes, as_codes
from moecheck._worker.protocol import Refusal, Region

_UNINITIALIZED = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
)


class PoisonedAllocations(TorchFunctionMode):
    """Fills what torch.empty and its kin return, which would often hold zeros or the last right answer."""

    def __init__(self, poison: int) -> None:
        super().__init__()
        self._poison = poison

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or func not in _UNINITIALIZED:
            return result
        if type(result) is torch.Tensor and result.layout == torch.strided and not result.is_meta:
            result.new_empty(0, dtype=torch.uint8).set_(result.untyped_storage()).fill_(self._poison)
        return result


def _never_compile_alone(code: CodeType) -> None:
    """torch.compile may still trace through it. torch._dynamo has this too, but takes seconds to import."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    elif hasattr(frames, "skip_code"):  # in older releases
        frames.skip_code(code)


# Called from a part of a kernel that torch.compile left uncompiled, it would be compiled for one `func` and
# then run in place of another.
_never_compile_alone(PoisonedAllocations.__torch_function__.__code__)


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
