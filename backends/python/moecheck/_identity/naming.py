"""Names a kernel to its worker, which is another process and so imports the kernel again."""

import contextlib
import importlib
import os
import pickle
import sys
from pathlib import Path

from moecheck._authorship import members_of
from moecheck._declaration import Kernel
from moecheck._identity.comparison import first_difference
from moecheck._identity.snapshot import snapshot_of

_VARIABLE = "_MOECHECK_KERNEL"


def importable_name(kernel: Kernel) -> tuple[str, str] | None:
    """The file or module that holds the kernel at its top level, and its name there."""
    for module in (sys.modules.get(getattr(kernel, "__module__", "")), *list(sys.modules.values())):
        members = members_of(module)
        names = (getattr(kernel, "__name__", ""), *members)
        name = next((name for name in names if members.get(name) is kernel), None)
        if name is not None and members.get("__file__"):
            in_package = members.get("__package__") and members.get("__spec__")
            source = members["__spec__"].name if in_package else members["__file__"]
            return source, name
    return None


def backend_spec(kernel: Kernel, scratch: Path) -> tuple[str, dict[str, str]]:
    """What --backend takes, and the variables from which `difference_from_callers` knows the kernel."""
    found = importable_name(kernel)
    if found is None:
        raise ValueError(
            f"{kernel!r} must be defined at the top level of a module, for a worker to import it"
        )
    source, name = found
    (scratch / "kernel.pickle").write_bytes(pickle.dumps((name, snapshot_of(kernel))))
    return f"python:{source}:{name}", {_VARIABLE: str(scratch / "kernel.pickle")}


def difference_from_callers(name: str, kernel: Kernel) -> str | None:
    """In a worker: what sets this kernel apart from the one that moecheck.check was given, if anything."""
    if _VARIABLE not in os.environ:
        return None
    named, callers = pickle.loads(Path(os.environ[_VARIABLE]).read_bytes())
    if named != name:
        return None
    for module in sorted(callers.imports):
        with contextlib.suppress(ImportError):  # the kernel will meet that itself
            importlib.import_module(module)
    return first_difference(callers, snapshot_of(kernel))
