"""Imports the user's kernel and the libraries that it needs."""

import functools
import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from moecheck._declaration import Kernel
from moecheck._identity.naming import difference_from_callers
from moecheck._worker.protocol import Refusal


def load_kernel(source: str, name: str) -> Kernel:
    module = _import_file(Path(source)) if "/" in source else importlib.import_module(source)
    try:
        kernel = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
        raise Refusal(
            "error", f"{source} has no '{name}'; it defines: {', '.join(own) or 'nothing'}"
        ) from None
    if not callable(kernel):
        raise Refusal("error", f"'{name}' in {source} is not a function")
    if difference := difference_from_callers(name, kernel):
        raise Refusal(
            "error",
            f"importing {source} gives another '{name}' than moecheck.check was given: {difference} differs. "
            "The kernel runs in a new process, which sees nothing that was patched or set after the import. "
            f"Undo that, or check the fresh import by its name, 'python:{source}:{name}'",
        )
    return kernel


def require(library: str) -> str:
    """Imports a library, and returns its name and version."""
    try:
        importlib.import_module(library)
    except ImportError as error:
        raise NotImplementedError(
            f"{sys.executable} cannot import {library} ({error}); MOECHECK_PYTHON chooses another interpreter"
        ) from None
    package = library.partition(".")[0]
    return f"{package} {getattr(sys.modules[package], '__version__', '')}".strip()


def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    name = f"_{path.stem}_kernel" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
