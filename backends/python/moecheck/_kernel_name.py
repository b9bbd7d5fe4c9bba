"""Names a kernel to its worker, which is another process and so imports the kernel again."""

import os
import sys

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
    """The name in its code, which a wrapper cannot borrow, then those of the functions that it wraps."""
    code, wrapped = getattr(kernel, "__code__", None), getattr(kernel, "__wrapped__", None)
    own: str = type(kernel).__name__ if code is None else code.co_name
    return own if wrapped is None else f"{own} {_layers_of(wrapped)}"
