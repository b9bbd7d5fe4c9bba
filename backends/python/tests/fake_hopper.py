"""A plain function that moves its tensors to a GPU by itself, with torch.cuda faked on the CPU."""

from types import SimpleNamespace

import fake_device
import torch
from sample_kernels import layer

moved = []
empty = torch.empty
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    L2_cache_size=1 << 20,
    pci_domain_id=0,
    pci_bus_id=0x5D,
    pci_device_id=0,
)
vars(torch.cuda).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    is_current_stream_capturing=lambda: False,
    device_count=lambda: 2,
    current_device=lambda: 0,
    set_device=lambda index: None,
    synchronize=lambda: None,
    max_memory_allocated=lambda index: len(moved) if index == 1 else 0,
    memory_reserved=lambda index: 0,
    get_device_properties=lambda place: H100 if place.index == 1 else None,
    Event=fake_device.Event,
)
torch.empty = lambda *sizes, device=None, **options: empty(*sizes, **options)


def moves(tensors, params):
    moved.append(True)
    return layer(tensors, params)


def stays(tensors, params):
    return layer(tensors, params)
