"""A separate shared expert in 16 bits. A model brings its own; the layer overlaps it and adds its output."""

import torch
from torch.nn.functional import linear, silu

from moecheck._declaration import Tensors


class SharedExpert(torch.nn.Module):
    def __init__(self, weights: Tensors) -> None:
        super().__init__()
        self._w13, self._w2 = weights["shared_w13"], weights["shared_w2"]
        self._gate = weights.get("shared_gate")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = linear(x, self._w13).float().chunk(2, dim=-1)
        out = linear((silu(gate) * up).to(x.dtype), self._w2)
        if self._gate is None:
            return out
        return (out * linear(x.float(), self._gate.float()).sigmoid()).to(x.dtype)
