"""A collective kernel's process group, and what its ranks do together around the kernel."""

import atexit
import mmap
import os
from typing import Any

import torch
import torch.distributed as dist

from moecheck._loopback import default_to_loopback
from moecheck._worker.device import Device
from moecheck._worker.protocol import Fields

_LINK_BYTES = 64 << 20
_LINK_REPEATS = 5


def join_group(device: Device) -> None:
    """Makes torch.distributed's default group: of all ranks under --ranks, and else of this one alone."""
    if not dist.is_available():
        raise NotImplementedError(f"torch {torch.__version__} was built without torch.distributed")
    if dist.is_initialized():
        raise RuntimeError("moecheck makes the default process group, so a backend must not")
    default_to_loopback()
    kind = device.location.type
    own = dist.Backend.default_device_backend_map.get(kind, "gloo")
    backend = "gloo" if own == "gloo" else f"cpu:gloo,{kind}:{own}"
    # Neither store listens on a port. torch's annotations do not export them.
    stores: Any = dist
    if ranks := int(os.environ.get("MOECHECK_RANKS", 0)):
        store = stores.FileStore(os.environ["MOECHECK_STORE"], ranks)
        dist.init_process_group(backend, store=store, rank=int(os.environ["RANK"]), world_size=ranks)
    else:
        dist.init_process_group(backend, store=stores.HashStore(), rank=0, world_size=1)
    atexit.register(_leave_group)


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class StartLine:
    """Where the ranks wait for each other before a timed call; the twin of the C worker's."""

    def __init__(self) -> None:
        self._counts: memoryview | None = None
        if "MOECHECK_START_LINE" in os.environ:
            with open(os.environ["MOECHECK_START_LINE"], "r+b") as file:
                self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
            self._rank = int(os.environ["RANK"])

    def wait(self) -> None:
        if self._counts is None:
            return
        self._counts[self._rank] += 1
        while min(self._counts) < self._counts[self._rank]:
            os.sched_yield()


def measure_link(device: Device) -> Fields:
    if "MOECHECK_RANKS" not in os.environ or (ranks := dist.get_world_size()) == 1:
        return {}
    sizes = [0 if rank == dist.get_rank() else _LINK_BYTES // (ranks - 1) for rank in range(ranks)]
    sent, received = (device.allocate(sum(sizes)).fill_(1) for _ in range(2))
    microseconds = min(
        device.microseconds_of(lambda: dist.all_to_all_single(received, sent, sizes, sizes))
        for _ in range(_LINK_REPEATS)
    )
    return {
        "link": 1e6 * sum(sizes) / microseconds,
        "link.source": "measured: torch.distributed's all-to-all of 64 MiB from each rank",
    }
