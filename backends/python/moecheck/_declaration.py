"""What a Python backend says about itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Params = dict[str, Any]
Tensors = dict[str, Any]  # torch tensors, unless a prepare step made something else
Kernel = Callable[[Tensors, Params], Any]
Profile = str | Mapping[str, Any]

_ATTRIBUTE = "_moecheck_declaration"


@dataclass(frozen=True)
class TunedRow:
    """A row of a library's tuning table, and case lines on which `tactic` uses it."""

    table: str
    row: str
    tactic: str
    cases: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class backend:  # noqa: N801 (it is used as a decorator)
    """Adds declarations to a kernel: `@moecheck.backend(device="cuda", tactics=["small", "large"])`.

    docs/python.md explains each. The decorated function can still be called as before.
    """

    name: str | None = None
    version: str | None = None
    requires: Sequence[str] = ()

    device: str = "cpu"
    device_name: str | None = None
    arch: str | None = None
    transfer: Callable[[torch.Tensor], torch.Tensor] | None = None
    synchronize: Callable[[], object] | None = None
    graphs: bool = True
    collective: bool = False

    accept: Callable[[Tensors, Params], object] | None = None
    features: Sequence[str] = ()
    hidden_multiple: int = 1
    intermediate_multiple: int = 1
    limits: Mapping[str, int] | None = None
    repeated_slots: bool = True
    empty_slots: bool = True
    layout: str = "canonical"
    prepare: Callable[[Tensors, Params], Mapping[str, Any]] | None = None
    tactics: Sequence[str] | Callable[[Tensors, Params], Sequence[str]] = ("default",)
    tuning_tables: Callable[[], Sequence[TunedRow]] | None = None

    profile: Profile | Callable[[Tensors, Params], Profile | None] | None = None
    stages: Sequence[str] | None = None
    deterministic: bool = False
    batch_invariant: bool = False

    in_place: bool = False
    output_buffers: bool = False
    workspace: Callable[[Tensors, Params], int] | None = None
    poison_allocations: bool = True

    def __post_init__(self) -> None:
        for field in ("requires", "features", "stages"):
            joined_names(field, getattr(self, field) or ())
        if not callable(self.tactics):
            joined_names("tactics", self.tactics)

    def __call__(self, kernel: Kernel) -> Kernel:
        # A new function, so that one kernel can be declared in several ways.
        @functools.wraps(kernel)
        def declared(tensors: Tensors, params: Params) -> Any:
            return kernel(tensors, params)

        setattr(declared, _ATTRIBUTE, self)
        return declared


def joined_names(field: str, names: Sequence[str]) -> str:
    if isinstance(names, str) or not all(isinstance(n, str) and n and "," not in n for n in names):
        raise TypeError(f"{field} must be a list of names without commas, not {names!r}")
    return ",".join(names)


def declaration_of(kernel: Kernel) -> backend:
    declaration: backend = getattr(kernel, _ATTRIBUTE, backend())
    return declaration


def kernel_name(kernel: Kernel) -> str:
    function = kernel.func if isinstance(kernel, functools.partial) else kernel
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
