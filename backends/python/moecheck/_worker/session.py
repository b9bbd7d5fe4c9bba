import time

import torch

from moecheck._declaration import Kernel, Params, Tensors, declaration_of, joined_names
from moecheck._params import flatten, for_kernel
from moecheck._worker.allocations import GUARD_BYTE, Allocations
from moecheck._worker.buffer import map_file, without_data
from moecheck._worker.call import Call
from moecheck._worker.ceilings import measure_ceilings
from moecheck._worker.device import Device
from moecheck._worker.protocol import Fields, Reply, Request
from moecheck._worker.ranks import join_group, measure_link
from moecheck._worker.streams import Streams
from moecheck._worker.timing import TimedCall
from moecheck._worker.weights import WeightSet

# New buffers that the kernel never sees. One may get memory that a graph still points to.
_CANARY_SIZES = [512 << shift for shift in range(14)]


def _outline(request: Request) -> tuple[Tensors, Params]:
    tensors = {region.name: without_data(region) for region in (*request.weights, *request.inputs)}
    return tensors, for_kernel(request.params, request.options["tactic"])


class Session:
    """A kernel on its open device. Each request is served by the method of its name."""

    def __init__(self, kernel: Kernel, device_index: int) -> None:
        self._kernel = kernel
        self._declared = declaration_of(kernel)
        self.device = Device(self._declared, device_index)
        if self._declared.collective:
            join_group(self.device)
        self._allocations = Allocations()
        self._streams = Streams(self.device)
        self._sets: dict[int, WeightSet] = {}
        self._captured: Call | None = None
        self._timed: TimedCall | None = None
        torch.set_grad_enabled(False)

    def answer(self, request: Request) -> Reply:
        if request.command not in ("sample_stages", "sample", "end_timing", "sample_drift"):
            self._timed = None
        result = getattr(self, f"_{request.command}")(request)
        return result if isinstance(result, Reply) else Reply(result or {})

    def is_healthy(self) -> bool:
        try:
            self.device.raise_pending_error()
        except Exception:
            return False
        return True

    def _tactics(self, request: Request) -> Fields:
        assert callable(self._declared.tactics)
        return {"tactics": joined_names("tactics", self._declared.tactics(*_outline(request)))}

    def _tuned_rows(self, _: Request) -> Fields:
        assert self._declared.tuning_tables is not None
        rows = self._declared.tuning_tables()
        fields: Fields = {"rows": len(rows)}
        for index, row in enumerate(rows):
            fields |= flatten({**vars(row), "cases": "\n".join(row.cases)}, f"{index}.")
        return fields

    def _accept(self, request: Request) -> Fields:
        declared = self._declared
        tensors, params = _outline(request)
        if declared.collective and "ranks" not in params and params.get("ep_size", 1) > 1:
            raise NotImplementedError(
                "it is collective, so it takes --ranks and not one rank's part of a sum"
            )
        if declared.accept is not None and declared.accept(tensors, params) is False:
            raise NotImplementedError("its accept function returned False")
        profile = declared.profile(tensors, params) if callable(declared.profile) else declared.profile
        fields = flatten({"name": profile} if isinstance(profile, str) else profile or {}, "profile.")
        if declared.stages is not None:
            fields["stages"] = ",".join(declared.stages)
        elif not declared.output_buffers:
            fields["stages"] = "*"
        self.device.notice_use()
        return fields | self.device.describe_used()

    def _prepare(self, request: Request) -> None:
        self._sets[request.options["set"]] = WeightSet(self._declared, self.device, request)

    def _reload(self, request: Request) -> None:
        self._sets[request.options["set"]].reload(request)

    def _release(self, request: Request) -> None:
        del self._sets[request.options["set"]]

    def _run(self, request: Request) -> Fields:
        call, frame = self._new_call(request)
        if request.options["side_stream"] and self.device.has_streams:
            call.run_aside(self._streams)
        else:
            call.run()
        return call.finish(frame, check_weights=request.options["check_weights"])

    def _repeat(self, request: Request) -> Reply:
        call, frame = self._new_call(request)
        watch = call.drift_watch(frame, edge_rows=0)
        start = time.perf_counter()
        for index in range(request.options["calls"]):
            if request.options["in_place"]:
                call.load_inputs(frame)
            call.poison(request.options["poison"])
            launch = call.launcher()
            if index % 2 == 1 and self.device.has_streams:
                self._streams.disturb()
            launch()
            self.device.raise_pending_error()
            watch.note(call.out())
        seconds = time.perf_counter() - start
        return Reply({"seconds": seconds}, watch.report().samples)

    def _sample_drift(self, _: Request) -> Reply:
        assert self._timed is not None
        return self._timed.drift()

    def _begin_timing(self, request: Request) -> Fields:
        self._timed = TimedCall(self.device, *self._new_call(request), request.options)
        return self._timed.setup()

    def _sample_stages(self, _: Request) -> Reply:
        assert self._timed is not None
        return self._timed.sample_stages()

    def _sample(self, request: Request) -> Reply:
        assert self._timed is not None
        return self._timed.sample(request.options)

    def _end_timing(self, _: Request) -> Fields:
        assert self._timed is not None
        return self._timed.finish()

    def _capture(self, request: Request) -> None:
        call, _ = self._new_call(request)
        call.run()
        call.capture()
        self._captured = call

    def _replay(self, request: Request) -> Fields:
        assert self._captured is not None
        frame = map_file(request.file, shared=True)
        canaries = [*map(self.device.allocate, _CANARY_SIZES), *self._captured.freed_since_capture()]
        with torch.inference_mode():  # in which the kernel may have made some
            for canary in canaries:
                canary.fill_(GUARD_BYTE)
        self._captured.load(frame, request.options["poison"])
        self._captured.run()
        fields = self._captured.finish(frame, check_weights=request.options["check_weights"])
        return {**fields, "canaries_intact": all(bool((c.cpu() == GUARD_BYTE).all()) for c in canaries)}

    def _release_graph(self, _: Request) -> None:
        self._captured = None

    def _ceilings(self, _: Request) -> Fields:
        self.device.notice_use()
        return {**measure_link(self.device), **measure_ceilings(self.device.used or self.device)}

    def _new_call(self, request: Request) -> tuple[Call, torch.Tensor]:
        frame = map_file(request.file, shared=True)
        weights = self._sets[request.options["set"]]
        return Call(self._kernel, self.device, self._allocations, weights, request, frame), frame
