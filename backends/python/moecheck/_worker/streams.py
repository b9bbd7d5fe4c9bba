"""Work on other streams than the one that a kernel is given."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from moecheck._worker.device import Device

# About 25 ms, in which a kernel's Python code can queue all its work.
_CYCLES_TO_HOLD_UP = 50_000_000
# One pass takes an H100 about 90 µs.
_SCRATCH_BYTES = 128 << 20
_PASSES_TO_DISTURB = 12


class Streams:
    """Needs a device that has streams."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Makes a second stream the current one, and holds up the default stream."""
        self._device.synchronize()
        self._device.spin(_CYCLES_TO_HOLD_UP)
        with self._device.on_stream(self._second):
            yield

    def disturb(self) -> None:
        """Keeps the device busy for about a millisecond."""
        scratch = self._scratch
        with self._device.on_stream(self._second):
            for _ in range(_PASSES_TO_DISTURB):
                scratch.add_(1)

    @functools.cached_property
    def _second(self) -> Any:
        return self._device.new_stream()

    @functools.cached_property
    def _scratch(self) -> torch.Tensor:
        return self._device.allocate(_SCRATCH_BYTES).view(torch.int32)
