"""What a torch device reaches with torch's own copy and matmul."""

import contextlib
import functools
import time
from collections.abc import Callable

import torch

from moecheck._worker.device import Device
from moecheck._worker.protocol import Fields

_COPY_BYTES = 512 << 20
_SIZES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH_SECONDS = 0.25
_REPEATS = 5

Product = Callable[[torch.Tensor, torch.Tensor], object]


def _scaled_mm(device: Device) -> Product:
    one = device.allocate(4).view(torch.float32).fill_(1)
    # By name, which is the only way before torch 2.5.
    return lambda a, b: torch._scaled_mm(a, b, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)


def measure_ceilings(device: Device) -> Fields:
    source, target = (device.allocate(_COPY_BYTES).view(torch.int32).fill_(1) for _ in range(2))
    fields: Fields = {
        "bandwidth": 2e6 * _COPY_BYTES / _best_microseconds(device, lambda: target.copy_(source)),
        "bandwidth.source": "measured: torch copy of 512 MiB, read plus write",
    }
    products: list[tuple[str, torch.dtype, str, Product]] = [
        ("bf16", torch.bfloat16, "torch.mm", torch.mm),
        ("fp16", torch.float16, "torch.mm", torch.mm),
        ("fp8", torch.float8_e4m3fnuz, "torch._scaled_mm", _scaled_mm(device)),
        ("fp8", torch.float8_e4m3fn, "torch._scaled_mm", _scaled_mm(device)),
        ("int8", torch.int8, "torch._int_mm", torch._int_mm),
    ]

    def keep_best(kind: str, name: str, rate: float, size: int) -> None:
        if rate > fields.get(f"peak.{kind}", 0):
            fields[f"peak.{kind}"] = rate
            fields[f"peak.{kind}.source"] = f"measured: {name} of size {size}"

    for kind, dtype, name, product in products:
        with contextlib.suppress(RuntimeError, ValueError):  # the device does not multiply in this type
            keep_best(kind, name, *_peak(device, dtype, product))
    if device.is_host:
        # A CPU without instructions for a narrow type is far faster in float32, to which a kernel may widen.
        widened = _peak(device, torch.float32, torch.mm)
        for kind, *_ in products:
            keep_best(kind, "torch.mm in float32", *widened)
    return fields


def _peak(device: Device, dtype: torch.dtype, product: Product) -> tuple[float, int]:
    """The best rate, and the size that gave it."""
    rates = []
    for size in _SIZES:
        matrix = device.allocate(size * size * dtype.itemsize).view(dtype).view(size, size)
        # Random, since a GPU multiplies zeros at a higher clock.
        device.upload(matrix, (8 * torch.randn(size, size)).to(dtype))
        product(matrix, matrix.T)  # the first one starts the library
        device.synchronize()
        started = time.monotonic()
        microseconds = _best_microseconds(device, functools.partial(product, matrix, matrix.T))
        rates.append((2e6 * size**3 / microseconds, size))
        if time.monotonic() - started > _LONG_ENOUGH_SECONDS:
            break
    return max(rates)


def _best_microseconds(device: Device, work: Callable[[], object]) -> float:
    return min(device.microseconds_of(work) for _ in range(_REPEATS))
