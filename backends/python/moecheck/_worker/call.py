from collections.abc import Callable, Mapping
from typing import Any

import torch

from moecheck._authorship import Author
from moecheck._declaration import Kernel, Tensors, declaration_of
from moecheck._dtypes import as_bytes
from moecheck._params import for_kernel
from moecheck._reports import Implementation, noting_implementations
from moecheck._worker.allocations import Allocation, Allocations
from moecheck._worker.buffer import Buffer
from moecheck._worker.device import Device
from moecheck._worker.drift_watch import DriftWatch
from moecheck._worker.protocol import Fields, Region, Request
from moecheck._worker.results import by_name, conformed, poison_result
from moecheck._worker.streams import Streams
from moecheck._worker.weights import WeightSet


class Call:
    """One call of the kernel with buffers of its own, which can be launched any number of times."""

    def __init__(
        self,
        kernel: Kernel,
        device: Device,
        allocations: Allocations,
        weights: WeightSet,
        request: Request,
        frame: torch.Tensor,
    ) -> None:
        self._kernel = kernel
        self._declared = declaration_of(kernel)
        self._device = device
        self._allocations = allocations
        self._weights = weights
        self._request = request
        self._params = for_kernel(weights.params, request.options["tactic"])
        self._params["stages"] = [name for name in request.options["stages"].split(",") if name]
        self._inputs = [Buffer(device, region) for region in request.inputs]
        self._outputs = [Buffer(device, r) for r in request.outputs if self._declared.output_buffers]
        self._workspace: list[Buffer] = []
        self._returned: Mapping[str, Any] = {}
        self._ran: list[Implementation] = []
        self._replay: Callable[[], object] | None = None
        self._held_by_graph: list[Allocation] = []
        self._guarded_allocations = False
        if self._declared.workspace is not None:
            size = int(self._declared.workspace(self._arguments(), dict(self._params)))
            memory = device.allocate(size + 2 * request.workspace.guard)
            self._workspace.append(Buffer(device, request.workspace, memory))
        self.load(frame, request.options["poison"])

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def load(self, frame: torch.Tensor, poison: int) -> None:
        """Brings in the frame's inputs and guards, and poisons the outputs and the workspace."""
        self._allocations.begin()
        self._guarded_allocations = False
        for buffer in (*self._outputs, *self._workspace):
            buffer.load_guards(frame)
        self.poison(poison)
        self.load_inputs(frame)

    def run(self) -> None:
        """Launches it to be checked, not timed."""
        launch = self.launcher()
        if self._declared.poison_allocations and self._replay is None:
            self._guarded_allocations = True
            with self._allocations.guarding(self._request.options["poison"]):
                launch()
        else:
            launch()
        self._device.notice_use(self._returned.values())

    def run_aside(self, streams: Streams) -> None:
        """Runs it on a second stream, and keeps the results as that stream sees them.

        Work that the kernel queued on the default stream then comes too late.
        """
        with streams.aside():
            self.run()
            seen = [buffer.data.clone() for buffer in self._outputs]
            returned = {
                name: value.clone()
                for name, value in self._returned.items()
                if isinstance(value, torch.Tensor)
                and not any(_share_memory(value, b.data) for b in self._outputs)
            }
        self._device.synchronize()
        for buffer, data in zip(self._outputs, seen, strict=True):
            buffer.data.copy_(data)
        self._returned = {**self._returned, **returned}

    def out(self) -> torch.Tensor:
        """A layer's result where it lies, or on the host if the device may be unable to compare it."""
        if "out" in self._returned:
            out = conformed(self._returned["out"], self._out_region)
        else:
            out = next(buffer for buffer in self._outputs if buffer.region.name == "out").tensor()
        return out if self._declared.transfer is None else out.cpu()

    def drift_watch(self, frame: torch.Tensor, *, edge_rows: int) -> DriftWatch:
        return DriftWatch(self._out_region, frame, edge_rows=edge_rows)

    def capture(self) -> None:
        """From here on, launching it replays a graph. Call `run` first, to keep compilation out of it."""
        self._device.synchronize()
        self._replay = self._device.capture(self.launcher(), Author(self._kernel))
        self._held_by_graph = self._allocations.in_use()

    def freed_since_capture(self) -> list[torch.Tensor]:
        """Memory that the kernel had when its graph was captured, and has dropped since."""
        return [allocation.data() for allocation in self._held_by_graph if not allocation.is_in_use()]

    def finish(self, frame: torch.Tensor, *, check_weights: bool, timed: bool = False) -> Fields:
        """Waits, copies everything back to the frame, and gives the fields of the reply."""
        self._device.raise_pending_error()
        for buffer in (*self._inputs, *self._outputs):
            buffer.store(frame)
        for buffer in self._workspace:
            buffer.store_guards(frame)
        guarded = {buffer.region.name: buffer.data for buffer in self._outputs}
        written = list(guarded)
        for region in self._request.outputs:
            if region.name not in self._returned:
                continue
            result = as_bytes(conformed(self._returned[region.name], region))
            frame[region.offset : region.offset + region.bytes].copy_(result)
            written.append(region.name)
            if region.name in guarded and not _share_memory(result, guarded[region.name]):
                del guarded[region.name]
        return {
            **self._weights.changes(guards_only=not check_weights),
            **self._allocations.damage(),
            **self._device.describe_used(),
            "implementation": " + ".join(dict.fromkeys(each.name for each in self._ran)),
            "config": " + ".join(dict.fromkeys(each.config for each in self._ran if each.config)),
            "fell_back": any(each.fell_back for each in self._ran),
            "written": ",".join(written),
            "guarded": ",".join(guarded),
            "workspace": any(len(buffer.data) for buffer in self._workspace),
            "allocations_guarded": self._guarded_allocations,
            "allocations_poisoned": self._guarded_allocations and not timed,
            "weights_checked": check_weights and bool(self._weights.watched),
        }

    def launcher(self) -> Callable[[], object]:
        """The function that queues the work. Making its arguments is not part of it, so that is not timed."""
        if self._replay is not None:
            return self._replay
        tensors, params = self._arguments(), dict(self._params)

        def launch() -> None:
            self._ran.clear()
            with noting_implementations(self._ran):
                self._returned = by_name(self._kernel(tensors, params))

        return launch

    def load_inputs(self, frame: torch.Tensor) -> None:
        for buffer in self._inputs:
            buffer.load(frame)
        self._device.synchronize()

    def load_part_of(self, name: str, frame: torch.Tensor, part: slice) -> None:
        next(buffer for buffer in self._inputs if buffer.region.name == name).load_part(frame, part)
        self._device.synchronize()

    def poison(self, poison: int) -> None:
        for buffer in (*self._outputs, *self._workspace):
            buffer.data.fill_(poison)
        # A graph writes to the tensors that its capture returned, and a kernel may keep its own.
        given = [value for value in self._weights.tensors.values() if isinstance(value, torch.Tensor)]
        given += [buffer.data for buffer in self._inputs]
        for region in self._request.outputs:
            value = self._returned.get(region.name)
            if isinstance(value, torch.Tensor) and not any(_share_memory(value, other) for other in given):
                poison_result(value, poison)
        self._device.synchronize()

    @property
    def _out_region(self) -> Region:
        return next(region for region in self._request.outputs if region.name == "out")

    def _arguments(self) -> Tensors:
        buffers = {buffer.region.name: buffer.tensor() for buffer in (*self._inputs, *self._outputs)}
        buffers.update((buffer.region.name, buffer.data) for buffer in self._workspace)
        return {**self._weights.tensors, **buffers}


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
