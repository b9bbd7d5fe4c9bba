"""Finds the accelerator of a kernel that declares none, and moves its tensors by itself."""

import contextlib
from typing import Any

import torch


def used_accelerator() -> torch.device | None:
    """The one on which torch has allocated memory. Importing a library may start one without using it."""
    for kind in ("cuda", "xpu", "hpu", torch._C._get_privateuse1_backend_name()):
        module = getattr(torch, kind, None)
        if module is None or not hasattr(module, "is_initialized") or not module.is_initialized():
            continue
        current = module.current_device()
        for index in sorted(range(module.device_count()), key=lambda index: index != current):
            if _has_allocated(module, index):
                return torch.device(kind, index)
    return None


def _has_allocated(module: Any, index: int) -> bool:
    with contextlib.suppress(AttributeError, RuntimeError):
        return bool(module.max_memory_allocated(index) or module.memory_reserved(index))
    return True  # a module that keeps no count was started for a reason
