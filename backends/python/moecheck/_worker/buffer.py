import mmap

import torch

from moecheck._dtypes import DTYPES
from moecheck._worker.device import Device
from moecheck._worker.protocol import Region

_COMPARE_CHUNK = 8 << 20


def map_file(file: int, *, shared: bool) -> torch.Tensor:
    """A memory file's bytes. Unless it is `shared`, writing to them changes only this process's copy."""
    pages = mmap.mmap(file, 0, access=mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.uint8)


def without_data(region: Region) -> torch.Tensor:
    return torch.empty_strided(region.shape, region.strides, dtype=DTYPES[region.dtype], device="meta")


class Buffer:
    """The device's copy of a Region of a memory file, guards included."""

    def __init__(self, device: Device, region: Region, memory: torch.Tensor | None = None) -> None:
        self.region = region
        self._device = device
        self._memory = device.allocate(region.bytes + 2 * region.guard) if memory is None else memory
        self.data = self._memory[region.guard : -region.guard]

    def tensor(self) -> torch.Tensor:
        """A new view each time, since a kernel may reshape the one that it is given."""
        region = self.region
        typed = self._memory[region.guard :].view(DTYPES[region.dtype])
        return typed.as_strided(region.shape, region.strides)

    def load(self, file: torch.Tensor) -> None:
        self._device.upload(self._memory, file[self.region.extent])

    def load_part(self, file: torch.Tensor, part: slice) -> None:
        """Only those bytes of its data."""
        self._device.upload(self.data[part], file[self.region.offset :][part])

    def store(self, file: torch.Tensor) -> None:
        file[self.region.extent].copy_(self._memory)

    def load_guards(self, file: torch.Tensor) -> None:
        for side in self._guards():
            self._device.upload(self._memory[side], file[self.region.extent][side])

    def store_guards(self, file: torch.Tensor) -> None:
        for side in self._guards():
            file[self.region.extent][side].copy_(self._memory[side])

    def first_change(self, file: torch.Tensor, *, guards_only: bool) -> int | None:
        """The offset from the data of the first byte that differs from the file's."""
        original = file[self.region.extent]
        chunks = [slice(at, at + _COMPARE_CHUNK) for at in range(0, len(original), _COMPARE_CHUNK)]
        for part in self._guards() if guards_only else chunks:
            present = self._memory[part].cpu()
            if not torch.equal(present, original[part]):
                start = part.indices(len(original))[0] - self.region.guard
                return start + int((present != original[part]).byte().argmax())
        return None

    def _guards(self) -> list[slice]:
        return [slice(None, self.region.guard), slice(-self.region.guard, None)]
