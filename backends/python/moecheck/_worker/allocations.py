"""Guards and poison for the memory that a kernel gets from torch."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from moecheck._worker.interception import Interception
from moecheck._worker.protocol import Fields

GUARD_BYTE = 0xA5  # as around outputs: small and finite in every float type, so adding to it changes it
# A guard holds a whole tile of rows, so that the commonest overrun damages nothing else.
_GUARD_ROWS = 256
_SHORTEST_GUARD = 64 << 10
_LONGEST_GUARD = 4 << 20
# What the kernel has dropped is kept until its guards are read, but no more than this.
_MOST_KEPT_BYTES = 256 << 20
# In a recent torch, a storage can take other memory and stay resizable.
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


class Allocation:
    """Moves a new tensor between two guards. Its storage keeps its size, and the tensor its offset of 0."""

    def __init__(self, tensor: torch.Tensor, maker: str, poison: int | None) -> None:
        storage = tensor.untyped_storage()
        self.description = f"{maker} of {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        self.size = storage.nbytes()
        row = tensor.shape[-1] * tensor.element_size() if tensor.dim() > 1 else 1
        # In whole multiples of the shortest, which keeps the allocator's alignment.
        self._guard = min(math.ceil(_GUARD_ROWS * row / _SHORTEST_GUARD) * _SHORTEST_GUARD, _LONGEST_GUARD)
        self.memory = tensor.new_empty(self.size + 2 * self._guard, dtype=torch.uint8)
        self.fill_guards()
        if poison is None:
            self.data().copy_(_bytes_of(tensor))
        else:
            self.data().fill_(poison)
        inner = self.memory.untyped_storage()[self._guard : self._guard + self.size]
        if _CAN_SWAP:
            getattr(storage, "_swap_data_ptr_")(inner)  # noqa: B009 (torch does not annotate it)
        else:
            tensor.set_(inner, 0, tensor.shape, tensor.stride())
        self._kernels_storage = StorageWeakRef(tensor.untyped_storage())

    def data(self) -> torch.Tensor:
        return self.memory[self._guard : -self._guard]

    def is_in_use(self) -> bool:
        return not self._kernels_storage.expired()

    def fill_guards(self) -> None:
        self.memory[: self._guard].fill_(GUARD_BYTE)
        self.memory[-self._guard :].fill_(GUARD_BYTE)

    def first_damage(self) -> int | None:
        """The offset from the data of the first guard byte that has changed."""
        for offset in (-self._guard, self.size):
            guard = self.memory[self._guard + offset :][: self._guard]
            if int(guard.min()) != GUARD_BYTE or int(guard.max()) != GUARD_BYTE:
                return offset + int((guard.cpu() != GUARD_BYTE).byte().argmax())
        return None


class Allocations:
    """The tensors that all checked calls have allocated.

    So a workspace that one call makes and a later one overruns is watched too.
    """

    def __init__(self) -> None:
        self._watched: list[Allocation] = []
        self._unread_bytes = 0
        self._damage: Fields = {}
        self._reported = True

    def begin(self) -> None:
        """Starts a call. What a call that raised left behind must not be blamed on this one."""
        self._watched = self.in_use()
        if not self._reported:
            with torch.inference_mode():  # in which the kernel may have made them
                for allocation in self._watched:
                    allocation.fill_guards()
        self._damage, self._reported, self._unread_bytes = {}, False, 0

    @contextlib.contextmanager
    def guarding(self, poison: int) -> Iterator[None]:
        def take(tensor: torch.Tensor, maker: str, is_written: bool, is_pinned: bool) -> None:
            if not (is_pinned or _is_capturing()):
                self._add(tensor, maker, None if is_written else poison)
            elif not is_written:
                _bytes_of(tensor).fill_(poison)

        with Interception(take):
            yield

    def in_use(self) -> list[Allocation]:
        return [allocation for allocation in self._watched if allocation.is_in_use()]

    def damage(self) -> Fields:
        """Ends a call, once the device is idle."""
        self._read_guards(self._watched)
        self._watched, self._reported = self.in_use(), not self._damage
        return self._damage

    def _add(self, tensor: torch.Tensor, maker: str, poison: int | None) -> None:
        if self._unread_bytes > _MOST_KEPT_BYTES:
            self._release_dropped()
        self._watched.append(Allocation(tensor, maker, poison))
        self._unread_bytes += len(self._watched[-1].memory)

    def _release_dropped(self) -> None:
        kept = self.in_use()
        dropped = [allocation for allocation in self._watched if not allocation.is_in_use()]
        self._read_guards(dropped)
        self._watched, self._unread_bytes = kept, 0

    def _read_guards(self, allocations: list[Allocation]) -> None:
        for device in {allocation.memory.device for allocation in allocations}:
            module: Any = getattr(torch, device.type, None)
            if hasattr(module, "synchronize") and device.type != "cpu":
                module.synchronize()  # the kernel may have used any stream
        for allocation in allocations:
            if not self._damage and (offset := allocation.first_damage()) is not None:
                self._damage = {
                    "damaged_allocation": allocation.description,
                    "damaged_offset": offset,
                    "damaged_bytes": allocation.size,
                }


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _is_capturing() -> bool:
    """A kernel may capture a graph of its own, as an autotuner does. Guards could not be read then."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
