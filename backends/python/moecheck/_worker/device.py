"""Any torch device, by what its module offers. The word "cuda" names no vendor: others use it too."""

import contextlib
import dataclasses
import functools
import itertools
import platform
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from moecheck._authorship import Author
from moecheck._declaration import backend
from moecheck._worker.errors import first_line, headline, is_refusal
from moecheck._worker.protocol import Fields, Refusal
from moecheck._worker.sensors import sensors_of
from moecheck._worker.used_device import used_accelerator

_GRAPH_CLASSES = ("CUDAGraph", "XPUGraph", "NPUGraph")


class Device:
    def __init__(self, declared: backend, index: int) -> None:
        self._declared = declared
        self.location = torch.device(declared.device)
        self.is_accelerator = self.location.type != "cpu"
        self.is_host = not self.is_accelerator and declared.transfer is None
        self.used: Device | None = None  # the accelerator to which a kernel on the host moves its tensors
        self._module: Any = getattr(torch, self.location.type, None) if self.is_accelerator else None
        if self._module is not None:
            self._select(index if self.location.index is None else self.location.index)
        self.properties = self._ask("get_device_properties", self.location)
        self._events: list[Any] = []  # kept, since making one takes longer than recording it
        self.has_events = self._events_work()
        graph_classes = (getattr(self._module, name, None) for name in _GRAPH_CLASSES)
        self._graph_class: Any = next(filter(None, graph_classes), None) if declared.graphs else None
        self._probe = self.allocate(1)

    @property
    def has_graphs(self) -> bool:
        return self._graph_class is not None

    @property
    def has_streams(self) -> bool:
        return self._declared.transfer is None and all(
            hasattr(self._module, name) for name in ("Stream", "stream", "_sleep")
        )

    def new_stream(self) -> Any:
        return self._module.Stream()

    def on_stream(self, stream: Any) -> contextlib.AbstractContextManager[None]:
        context: contextlib.AbstractContextManager[None] = self._module.stream(stream)
        return context

    def describe(self) -> Fields:
        properties = self.properties
        known_name = _processor_name() if self.is_host else getattr(properties, "name", self.location.type)
        name = self._declared.device_name or known_name
        return {
            "device": name,
            "arch": self._declared.arch
            or (platform.machine() if self.is_host else architecture(name, properties)),
            "compute_units": getattr(properties, "multi_processor_count", 0),
            "memory_bytes": getattr(properties, "total_memory", 0),
            "host": self.is_host,
            "events": self.has_events,
            "graphs": self.has_graphs,
            "streams": self.has_streams,
        }

    def notice_use(self, results: Iterable[object] = ()) -> None:
        """Sets `used` once the kernel has allocated on an accelerator, or returned a result from one."""
        if not self.is_host or self.used is not None:
            return
        places = (result.device for result in results if isinstance(result, torch.Tensor))
        place = next((p for p in places if p.type not in ("cpu", "meta")), None) or used_accelerator()
        if place is not None:
            # Its tensors come from the host, so a graph could not replay the call.
            self.used = Device(dataclasses.replace(self._declared, device=str(place), graphs=False), 0)

    def describe_used(self) -> Fields:
        # Tensors that come from the host are on no stream.
        described = self.used.describe() | {"streams": False} if self.used else {}
        return {f"used.{key}": value for key, value in described.items()}

    def allocate(self, size: int) -> torch.Tensor:
        transfer = self._declared.transfer
        place = self.location if transfer is None else torch.device("cpu")
        memory = None
        try:
            memory = torch.empty(size, dtype=torch.uint8, device=place)
            return memory if transfer is None else transfer(memory)
        except (RuntimeError, MemoryError) as error:
            # The host's allocator fails for no other reason, and some devices' have no type for this one.
            on_host = memory is None and place.type == "cpu"
            if on_host or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or self._lacks(size):
                raise Refusal("no_memory", f"cannot allocate {size} bytes") from None
            raise

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> None:
        transfer = self._declared.transfer
        target.copy_(source if transfer is None else transfer(source))

    def synchronize(self) -> None:
        if self._declared.synchronize is not None:
            self._declared.synchronize()
        elif hasattr(self._module, "synchronize"):
            self._module.synchronize()
        elif self.used is not None:
            self.used.synchronize()
        elif torch.cuda.is_initialized():  # a prepare step may be the first to use it
            torch.cuda.synchronize()

    def raise_pending_error(self) -> None:
        """Waits for the device. A refused launch is reported only by the next one, so this makes one."""
        self._probe.fill_(1)
        if self.used is not None:
            self.used.raise_pending_error()
        self.synchronize()

    def microseconds_of(self, work: Callable[[], object]) -> float:
        stopwatch = Stopwatch(self)
        stopwatch.note()
        work()
        stopwatch.note()
        return stopwatch.microseconds()[0]

    def recorded_event(self, number: int) -> Any:
        if number == len(self._events):
            self._events.append(self._module.Event(enable_timing=True))
        self._events[number].record()
        return self._events[number]

    def capture(self, work: Callable[[], object], author: Author) -> Callable[[], object]:
        """Returns the function that replays it."""
        graph = self._graph_class()
        try:
            with self._module.graph(graph):
                work()
        except Exception as error:
            cause = error.__context__ or error  # ending a broken capture raises an error of its own
            # A kernel that declines leaves the device sound, so the worker need not start again.
            healthy = is_refusal(error, author)
            raise Refusal(
                "not_capturable", first_line(cause), error=headline(cause), healthy=healthy
            ) from None
        replay: Callable[[], object] = graph.replay
        return replay

    def spin(self, cycles: int) -> None:
        """Queues a wait, if the device's module has one."""
        self._ask("_sleep", cycles)

    def state(self) -> Fields:
        if fields := self._read_sensors():
            return fields
        clock = self._ask("clock_rate")
        return {"clock_mhz": float(clock)} if clock else {}

    @property
    def hardware_arch(self) -> str:
        """Whatever the kernel declares."""
        return architecture(getattr(self.properties, "name", ""), self.properties)

    @functools.cached_property
    def _read_sensors(self) -> Callable[[], Fields]:
        return sensors_of(self.hardware_arch, self.location.index, self.properties)

    def _lacks(self, size: int) -> bool:
        free_and_total = self._ask("mem_get_info")
        return free_and_total is not None and size > free_and_total[0]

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
        """Returns None if the device's module lacks the function, or the library behind it."""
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
            self._moments.append(self._device.recorded_event(len(self._moments)))
        else:
            self._device.synchronize()
            self._moments.append(time.perf_counter())

    def microseconds(self) -> list[float]:
        """Returns the time from each moment to the next."""
        self._device.synchronize()
        laps = itertools.pairwise(self._moments)
        if self._device.has_events:
            return [1e3 * float(start.elapsed_time(stop)) for start, stop in laps]
        return [1e6 * (stop - start) for start, stop in laps]


def architecture(name: str, properties: Any) -> str:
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
