"""What twin.c is, in Python: one memory fault for each tactic, on a device that prints what it does."""

import os

import fake_device
import torch
from sample_kernels import layer, past_the_end
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import moecheck


def trace(step):
    with open(os.environ["TWIN_TRACE"], "a") as file:
        print(step, file=file)


class Event(fake_device.Event):
    def record(self):
        trace("event")


class Graph(fake_device.Graph):
    def replay(self):
        with _disable_current_modes():
            super().replay()
        trace("replay")


class Flushes(TorchDispatchMode):
    """Nothing else here is as large as the cache, but for the ceilings' buffers."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        size = args[0].nbytes if args and isinstance(args[0], torch.Tensor) else 0
        if size > fake_device.CACHE_BYTES and not func.is_view:
            access = "write" if func._schema.is_mutable else "read"
            trace(f"{access} {size // fake_device.CACHE_BYTES} times the cache")
        return func(*args, **(kwargs or {}))


torch.hpu.Event, torch.hpu.CUDAGraph = Event, Graph
torch.hpu._sleep = lambda cycles: trace("hold")
torch.hpu.clock_rate = lambda: trace("state") or 1234
Flushes().__enter__()


def element(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


CHANGED = 48.5  # 0x4242
FAULTS = {
    "right": lambda t, last: None,
    "past_output": lambda t, last: past_the_end(t["out"]).zero_(),
    "before_output": lambda t, last: element(t["out"], -1).zero_(),
    "unwritten_output": lambda t, last: t["out"][-1, -1].copy_(last),
    "past_workspace": lambda t, last: past_the_end(t["workspace"]).zero_(),
    "reads_workspace": lambda t, last: element(t["out"], 0).copy_(t["workspace"][:2].view(torch.bfloat16)),
    "past_input": lambda t, last: element(t["x"], len(t["x"]) * t["x"].stride(0)).zero_(),
    "changes_input": lambda t, last: element(t["x"], 0).fill_(CHANGED),
    "row_padding": lambda t, last: element(t["x"], t["x"].shape[1]).zero_(),
    "past_weight": lambda t, last: past_the_end(t["w2"]).zero_(),
    "changes_weight": lambda t, last: element(t["w2"], 0).fill_(CHANGED),
}


@moecheck.backend(
    name="twin",
    device="hpu",
    transfer=lambda tensor: tensor,
    tactics=list(FAULTS),
    accept=lambda tensors, params: tensors["topk_ids"].dtype == torch.int32,
    output_buffers=True,
    workspace=lambda tensors, params: 4 * params["hidden"] + 2 * params["intermediate"],
)
def kernel(tensors, params):
    last = tensors["out"][-1, -1].clone()
    tensors["out"].copy_(layer(tensors, params))
    FAULTS[params["tactic"]](tensors, last)
    trace("launch")
