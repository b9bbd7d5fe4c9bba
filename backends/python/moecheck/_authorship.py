"""Tells the code of a kernel's author from the libraries that it calls."""

import functools
import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moecheck._declaration import declaration_of

# Libraries even when they are run from a checkout.
_FRAMEWORKS = frozenset({"moecheck", "numpy", "torch", "triton"})
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def members_of(thing: object) -> Mapping[str, Any]:
    """Returns the object's __dict__, if it has one. getattr would make a lazy module import itself."""
    try:
        members: Mapping[str, Any] = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    return members


@functools.cache
def is_installed(file: str) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint(Path(file).parts)


@functools.cache
def is_standard(file: str) -> bool:
    """Whether the file is part of Python's standard library."""
    folders = (sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED"))
    path = Path(os.path.realpath(file))
    return not is_installed(file) and any(f and path.is_relative_to(os.path.realpath(f)) for f in folders)


class Author:
    """Owns every module that is not installed, and the packages of the kernel and of its declarations."""

    def __init__(self, kernel: Any = None) -> None:
        parts = [kernel, *filter(callable, vars(declaration_of(kernel)).values())]
        functions = (part.func if isinstance(part, functools.partial) else part for part in parts)
        packages = {package_of(getattr(function, "__module__", None)) for function in functions}
        self._packages = packages - sys.stdlib_module_names

    def owns(self, namespace: Mapping[str, Any]) -> bool:
        """Takes a module's globals."""
        package, file = package_of(namespace.get("__name__")), namespace.get("__file__")
        if not isinstance(file, str):
            return package == "__main__"
        if package in _FRAMEWORKS:
            return False
        return package in self._packages or not (is_installed(file) or is_standard(file))
