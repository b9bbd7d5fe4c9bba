"""Finds the caller's own functions and mocks inside installed libraries."""

import sys
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType
from typing import Any

from moecheck._authorship import Author, members_of, package_of


def is_mock(value: object) -> bool:
    return type(value).__module__ == "unittest.mock"


def patches_in(packages: Collection[str], author: Author) -> Iterator[tuple[str, str]]:
    """Each patched name, with what it now holds."""
    for module_name, module in list(sys.modules.items()):
        package = package_of(module_name)
        if package not in packages or package in sys.stdlib_module_names or author.owns(members_of(module)):
            continue
        for owner, namespace in _namespaces(module_name, members_of(module)):
            for name, value in list(namespace.items()):
                if type(value) is FunctionType and author.owns(value.__globals__):
                    yield f"{owner}.{name}", f"{value.__code__.co_name}:{value.__code__.co_firstlineno}"
                elif is_mock(value):
                    yield f"{owner}.{name}", "mock"


def _namespaces(module_name: str, members: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    yield module_name, members
    for name, value in list(members.items()):
        if issubclass(type(value), type) and vars(value).get("__module__") == module_name:
            yield f"{module_name}.{name}", vars(value)
