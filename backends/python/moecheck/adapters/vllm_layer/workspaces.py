"""Lets moecheck's poison and guards into vLLM's workspaces.

A server cuts them from one buffer, sized at start-up, which keeps the last layer's values. Here each is an
allocation of its own, made in the call.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from vllm.v1.worker.workspace import current_workspace_manager

from moecheck.adapters.vllm_layer import process


class Workspaces:
    """One layer's."""

    def __init__(self) -> None:
        self._device = process.device()
        self._lasting: dict[Hashable, Any] = {}
        self._held_by_graphs: list[dict[Hashable, Any]] = []

    def begin_call(self, *, is_captured: bool) -> None:
        """A graph reuses the lasting buffers of the eager call before it, so making them is not timed."""
        if is_captured:
            self._held_by_graphs.append(self._lasting)
        else:
            self._lasting = {}
        manager = current_workspace_manager()
        manager.get_simultaneous = self._scratch
        manager.get_persistent_resource = self._resource

    def _scratch(self, *requests: tuple[tuple[int, ...], torch.dtype]) -> list[torch.Tensor]:
        return [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in requests]

    def _resource(self, key: Hashable, factory: Callable[[], Any]) -> Any:
        if key not in self._lasting:
            self._lasting[key] = factory()
        return self._lasting[key]
