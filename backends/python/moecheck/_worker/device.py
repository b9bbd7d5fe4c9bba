"""Any torch device, by what its module offers. The word "cuda" names no vendor: others use it too."""

import contextlib
import itertools
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moecheck._declaration import backend
from moecheck._worker.protocol import Fields, Refusal

_FLUSH_BYTES = 512 << 20  # twice the largest last-level cache of any GPU so far
_GRAPH_CLASSES = ("CUDAGraph", "XPUGraph", "NPUGraph")


class Device:
    def __init__(self, declared: backend, index: int) -> None:
        self._declared = declared
        self.location = torch.device(declared.device)
        self.is_host = self.location.type == "cpu" and declared.transfer is None
        self._module: Any = None if self.location.type == "cpu" else getattr(torch, self.location.type, None)
        if self._module is not None:
            self._select(index if self.location.index is None else self.location.index)
        self.has_events = self._events_work()
        graph_classes = (getattr(self._module, name, None) for name in _GRAPH_CLASSES)
        self._graph_class: Any = next(filter(None, graph_classes), None) if declared.graphs else None
        self._flush_buffer: torch.Tensor | None = None
        self._probe = self.allocate(1)

    @property
    def has_graphs(self) -> bool:
        return self._graph_class is not None

    def describe(self) -> Fields:
        properties = self._ask("get_device_properties", self.location)
        known_name = _processor_name() if self.is_host else getattr(properties, "name", self.location.type)
        name = self._declared.device_name or known_name
        return {
            "device": name,
            "arch": self._declared.arch or (platform.machine() if self.is_host else _arch(name, properties)),
            "compute_units": getattr(properties, "multi_processor_count", 0),
            "memory_bytes": getattr(properties, "total_memory", 0),
            "host": self.is_host,
            "events": self.has_events,
            "graphs": self.has_graphs,
        }

    def allocate(self, size: int) -> torch.Tensor:
        try:
            if self._declared.transfer is not None:
                return self._declared.transfer(torch.empty(size, dtype=torch.uint8))
            return torch.empty(size, dtype=torch.uint8, device=self.location)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RuntimeError) and not any(
                sign in str(error) for sign in ("out of memory", "can't allocate memory")
            ):
                raise
            raise Refusal("no_memory", f"cannot allocate {size} bytes") from None

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> None:
        transfer = self._declared.transfer
        target.copy_(source if transfer is None else transfer(source))

    def synchronize(self) -> None:
        if self._declared.synchronize is not None:
            self._declared.synchronize()
        elif hasattr(self._module, "synchronize"):
            self._module.synchronize()
        elif torch.cuda.is_initialized():  # a plain function that moves its tensors by itself
            torch.cuda.synchronize()

    def raise_pending_error(self) -> None:
        """Waits for the device. A refused launch is reported only by the next one, so this makes one."""
        self._probe.fill_(1)
        self.synchronize()

    def microseconds_of(self, work: Callable[[], object]) -> float:
        stopwatch = Stopwatch(self)
        stopwatch.note()
        work()
        stopwatch.note()
        return stopwatch.microseconds()[0]

    def recorded_event(self) -> Any:
        event = self._module.Event(enable_timing=True)
        event.record()
        return event

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Returns the function that replays it."""
        graph = self._graph_class()
        try:
            with self._module.graph(graph):
                work()
        except Exception as error:
            cause = error.__context__ or error  # ending a broken capture raises an error of its own
            # A kernel that declines leaves the device sound, so the worker need not start again.
            declined = isinstance(error, NotImplementedError)
            raise Refusal("not_capturable", str(cause).strip().partition("\n")[0], healthy=declined) from None
        replay: Callable[[], object] = graph.replay
        return replay

    def flush_cache(self) -> None:
        """Also keeps the device busy while the timed work is queued behind it."""
        if self._flush_buffer is None:
            self._flush_buffer = self.allocate(_FLUSH_BYTES).view(torch.int32)
        self._flush_buffer.zero_()

    def state(self) -> Fields:
        clock = self._ask("clock_rate")
        return {"clock_mhz": float(clock)} if clock else {}

    def _select(self, index: int) -> None:
        kind = self.location.type
        if hasattr(self._module, "is_available") and not self._module.is_available():
            raise NotImplementedError(f"torch {torch.__version__} finds no {kind} device here")
        if index >= (self._ask("device_count") or index + 1):
            raise NotImplementedError(f"there is no {kind} device {index}")
        self.location = torch.device(kind, index)
        if hasattr(self._module, "set_device"):
            self._module.set_device(index)

    def _events_work(self) -> bool:
        self.has_events = True
        try:
            return hasattr(self._module, "Event") and self.microseconds_of(lambda: None) >= 0
        except (RuntimeError, TypeError, AttributeError):
            return False

    def _ask(self, function: str, *arguments: object) -> Any:
        """None if the device's module lacks the function, or the library behind it."""
        with contextlib.suppress(Exception):
            return getattr(self._module, function)(*arguments)
        return None


class Stopwatch:
    """Notes moments in the device's work: by events, else by the host's clock once the device is idle."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._moments: list[Any] = []

    def note(self) -> None:
        if self._device.has_events:
            self._moments.append(self._device.recorded_event())
        else:
            self._device.synchronize()
            self._moments.append(time.perf_counter())

    def microseconds(self) -> list[float]:
        """From each moment to the next."""
        self._device.synchronize()
        laps = itertools.pairwise(self._moments)
        if self._device.has_events:
            return [1e3 * float(start.elapsed_time(stop)) for start, stop in laps]
        return [1e6 * (stop - start) for start, stop in laps]


def _arch(name: str, properties: Any) -> str:
    gfx = str(getattr(properties, "gcnArchName", ""))
    if gfx.startswith("gfx"):
        return gfx.partition(":")[0]
    if name.startswith(("NVIDIA", "Tesla", "Quadro")) and hasattr(properties, "major"):
        return f"sm_{properties.major}{properties.minor}"
    return ""


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
