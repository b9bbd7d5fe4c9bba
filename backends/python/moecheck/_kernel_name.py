"""Names a kernel to its worker, which is another process and so imports the kernel again."""

import contextlib
import dis
import functools
import os
import sys
import zlib
from collections.abc import Iterable
from types import FunctionType

from moecheck._declaration import Kernel

_VARIABLE = "_MOECHECK_KERNEL"


def backend_spec(kernel: Kernel) -> tuple[str, dict[str, str]]:
    """What --backend takes, and the variables from which `is_as_named` knows the kernel again."""
    for module in (sys.modules.get(kernel.__module__), *list(sys.modules.values())):
        members = getattr(module, "__dict__", {})
        names = (getattr(kernel, "__name__", ""), *members)
        name = next((name for name in names if members.get(name) is kernel), None)
        if name is not None and members.get("__file__"):
            in_package = members.get("__package__") and members.get("__spec__")
            source = members["__spec__"].name if in_package else members["__file__"]
            return f"python:{source}:{name}", {_VARIABLE: f"{name}={_layers_of(kernel)}"}
    raise ValueError(f"{kernel!r} must be defined at the top level of a module, for a worker to import it")


def is_as_named(name: str, kernel: Kernel) -> bool:
    """False if the caller had bound `name` to another function than an import does."""
    named, _, layers = os.environ.get(_VARIABLE, "").partition("=")
    return named != name or layers == _layers_of(kernel)


def _layers_of(kernel: object) -> str:
    """The place of its code, which a wrapper cannot borrow, then those of the functions that it wraps."""
    if isinstance(kernel, functools.partial):
        return f"partial({_digest([*kernel.args, *kernel.keywords.values()])}) {_layers_of(kernel.func)}"
    code, wrapped = getattr(kernel, "__code__", None), getattr(kernel, "__wrapped__", None)
    own: str = type(kernel).__name__ if code is None else f"{code.co_name}:{code.co_firstlineno}"
    if wrapped is not None:
        return f"{own} {_layers_of(wrapped)}"
    return f"{own}({_digest(_settings_of(kernel))})" if isinstance(kernel, FunctionType) else own


def _settings_of(function: FunctionType) -> list[object]:
    """What tells two products of one factory apart. A variable that the function sets is state instead."""
    state = {step.argval for step in dis.get_instructions(function) if step.opname == "STORE_DEREF"}
    settings = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name not in state:
            with contextlib.suppress(ValueError):  # it was never set
                settings.append(cell.cell_contents)
    return settings


def _digest(values: Iterable[object]) -> int:
    """Of those that print alike in every process."""
    plain = [value for value in values if type(value) in (bool, int, float, str, type(None))]
    return zlib.crc32(ascii(plain).encode())
