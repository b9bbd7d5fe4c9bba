"""torch.hpu as a device with events and graphs, whose tensors are on the CPU."""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

MILLISECONDS_PER_CALL = 0.25
CACHE_BYTES = 8 << 20
HARDWARE = '{"devices": [{"name": "Acme X1", "bandwidth_gbs": 1, "peak_tflops": {"bf16": 1}}]}'


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        pass

    def elapsed_time(self, _):
        return MILLISECONDS_PER_CALL


class Graph(TorchDispatchMode):
    """Like a real one, it replays operations on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.steps.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.steps:
            result.copy_(func(*args, **kwargs))


@contextlib.contextmanager
def graph(recording):
    with recording:
        yield


torch.hpu = SimpleNamespace(
    Event=Event,
    CUDAGraph=Graph,
    graph=graph,
    clock_rate=lambda: 1234,
    get_device_properties=lambda _: SimpleNamespace(
        name="Acme X1", major=9, minor=0, L2_cache_size=CACHE_BYTES
    ),
)
