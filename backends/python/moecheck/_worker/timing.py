import torch

from moecheck._marks import listening
from moecheck._worker.cache_flush import CacheFlush
from moecheck._worker.call import Call
from moecheck._worker.device import Device, Stopwatch
from moecheck._worker.protocol import Fields, Reply
from moecheck._worker.ranks import StartLine

_MOST_MARKS = 4096
_LONGEST_STAGE_NAME = 64


class TimedCall:
    """Serves the requests from `begin_timing` to `end_timing`."""

    def __init__(self, device: Device, call: Call, frame: torch.Tensor, options: Fields) -> None:
        self._call = call
        self._frame = frame
        self._options = options
        self._start_line = StartLine()
        # Each sample has a first row of its own, and the case that is timed has another last one.
        self._watch = call.drift_watch(frame, edge_rows=1) if options["compare"] else None
        # Timed calls allocate without guards. This one has them, and shows which device the kernel uses.
        call.run()
        device.raise_pending_error()
        self._timer = device.used or device
        self._graph = options["graph"] and device.has_graphs
        self._flush = (
            CacheFlush(self._timer) if options["cold_cache"] and self._timer.is_accelerator else None
        )

    def setup(self) -> Fields:
        return {"events": self._timer.has_events, "graph": self._graph, "cold_cache": self._flush is not None}

    def sample(self, options: Fields) -> Reply:
        if self._graph and not self._call.is_captured:
            self._call.capture()
        if options["last"]:
            self._call.poison(self._options["poison"])
        launch = self._call.launcher()
        if options.get("fresh"):
            start = options["fresh_offset"]
            self._call.load_part_of(
                options["fresh"], self._frame, slice(start, start + options["fresh_bytes"])
            )
        self._prepare_sample()
        microseconds = self._timer.microseconds_of(launch)
        state = self._timer.state() if options["read_state"] else {}
        if self._watch is not None:
            self._watch.note(self._call.out())
        return Reply(state, [microseconds])

    def drift(self) -> Reply:
        assert self._watch is not None
        return self._watch.report()

    def sample_stages(self) -> Reply:
        stopwatch = Stopwatch(self._timer)
        marks: list[str] = []

        def note(stage: str) -> None:
            if len(marks) < _MOST_MARKS:
                stopwatch.note()
                marks.append(str(stage)[:_LONGEST_STAGE_NAME].replace(",", "+").strip() or "unnamed")

        launch = self._call.launcher()
        self._prepare_sample()
        with listening(note):
            stopwatch.note()
            launch()
        return Reply({"marks": ",".join(marks)}, stopwatch.microseconds())

    def finish(self) -> Fields:
        return self._call.finish(self._frame, check_weights=self._options["check_weights"], timed=True)

    def _prepare_sample(self) -> None:
        if self._options["in_place"]:
            self._call.load_inputs(self._frame)
        self._start_line.wait()
        if self._flush is not None:
            self._flush.queue()
