"""A kernel whose launch is refused when there are no tokens. As in CUDA, the next launch reports that."""

import torch
from sample_kernels import layer
from torch.utils._python_dispatch import TorchDispatchMode

import moecheck

pending = []


class Launches(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if pending and func is torch.ops.aten.fill_.Scalar and args[0].numel() > 0:
            raise RuntimeError(pending.pop())
        return func(*args, **(kwargs or {}))


Launches().__enter__()


@moecheck.backend(tactics=["returns", "raises"])
def kernel(tensors, params):
    torch.ones(1).fill_(0)  # a launch
    out = layer(tensors, params)
    if len(out) == 0:
        pending.append("invalid argument")
        if params["tactic"] == "raises":
            raise ValueError("no tokens")
    return out
