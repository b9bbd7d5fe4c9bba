"""Poisons the buffers that FlashInfer's runners keep from one call to the next."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from moecheck._worker.interception import Interception

_UNWRITTEN = (torch.empty, torch.empty_like, torch.Tensor.new_empty)


def is_checked_call() -> bool:
    """Allocations are poisoned only in a checked call. A timed one must do no more than a server's."""
    return any(isinstance(mode, Interception) for mode in _get_current_dispatch_mode_stack())


class Workspaces:
    """What a runner allocates without writing it, and keeps. A buffer that it clears once is left alone."""

    def __init__(self) -> None:
        self._kept: list[weakref.ref[torch.Tensor]] = []

    def find_in(self, allocating: Callable[[], object]) -> None:
        with _Allocations() as allocations:
            allocating()
        for reference, version in allocations.made:
            if (tensor := reference()) is not None and tensor._version == version:
                self._kept.append(reference)

    def poison(self) -> None:
        for reference in self._kept:
            if (tensor := reference()) is not None:
                # A new byte holds this call's poison.
                poison = tensor.new_empty(1, dtype=torch.uint8)
                tensor.reshape(-1).view(torch.uint8).copy_(poison)


class _Allocations(TorchFunctionMode):
    def __init__(self) -> None:
        self.made: list[tuple[weakref.ref[torch.Tensor], int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _UNWRITTEN and result.numel() and result.is_contiguous():
            self.made.append((weakref.ref(result), result._version))
        return result
