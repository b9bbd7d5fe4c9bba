import torch

from moecheck._worker.device import Device

_L2_MULTIPLE = 5  # as the cuda backend reads
_AMD_BYTES = 8 * (256 << 20)  # as the hip backend reads; torch does not report the Infinity Cache behind L2
_UNKNOWN_CACHE_BYTES = 512 << 20  # twice the largest last-level cache of any GPU so far
# With the reading, some 150 microseconds, for which the cuda backend holds its stream too.
_CYCLES_TO_QUEUE = 150_000


class CacheFlush:
    """Evicts the caches by reading. Writing would leave lines that the timed work has to write back."""

    def __init__(self, device: Device) -> None:
        self._device = device
        size = _L2_MULTIPLE * getattr(device.properties, "L2_cache_size", 0) or _UNKNOWN_CACHE_BYTES
        if device.hardware_arch.startswith("gfx"):
            size = _AMD_BYTES
        self._memory = device.allocate(size).view(torch.float32).fill_(1)

    def queue(self) -> None:
        """Queues the flush, which also keeps the device busy while the timed work is queued behind it."""
        self._memory.sum()
        self._device.spin(_CYCLES_TO_QUEUE)
