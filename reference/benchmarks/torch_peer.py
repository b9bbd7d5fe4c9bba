"""The reference that upstream MoE tests use: a float32 loop over the experts in use. It is not exact."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

Tensors = dict[str, torch.Tensor]

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Timing:
    """Seconds. `cpu` is summed over the threads."""

    wall: float
    cpu: float


def best_of(runs: int, body: Callable[[], object]) -> Timing:
    walls, cpus = [], []
    for _ in range(runs):
        wall, cpu = time.perf_counter(), time.process_time()
        body()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    return Timing(min(walls), min(cpus))


def dequantize(tensors: Tensors, scheme: str, name: str, expert: int) -> torch.Tensor:
    codes = tensors[name][expert]
    if scheme == "bf16":
        return codes.float()
    scale = tensors[f"{name}_scale"][expert]
    rows = codes.shape[0]
    if scheme == "fp8_block":
        blocks = codes.view(torch.float8_e4m3fn).float().view(rows // 128, 128, -1, 128)
        return blocks.mul_(scale[:, None, :, None]).view(rows, -1)
    values = E2M1[torch.stack([codes & 15, codes >> 4], dim=-1).int()].view(rows, -1, 32)
    return values.mul_(torch.exp2(scale.float() - 127)[:, :, None]).view(rows, -1)


def run_layer(tensors: Tensors, scheme: str, tokens: int) -> torch.Tensor:
    """The first `tokens` rows. Activations are not quantized, which only saves the peer time."""
    x = tensors["x"][:tokens].float()
    ids, weights = tensors["topk_ids"][:tokens], tensors["topk_weights"][:tokens]
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        rows, slots = torch.where(ids == expert)
        gate, up = (x[rows] @ dequantize(tensors, scheme, "w13", expert).T).chunk(2, dim=-1)
        y = (torch.nn.functional.silu(gate) * up) @ dequantize(tensors, scheme, "w2", expert).T
        out.index_add_(0, rows, y * weights[rows, slots, None])
    return out


def dgemm_products_per_second() -> float:
    size = 2048
    matrix = torch.randn(size, size, dtype=torch.float64)
    return size**3 / best_of(4, lambda: matrix @ matrix).wall


def read_bytes_per_second() -> float:
    values = torch.ones(1 << 28)
    return values.nbytes / best_of(5, values.sum).wall
