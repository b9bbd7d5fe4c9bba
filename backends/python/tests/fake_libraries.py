"""Stand-ins for the libraries that the adapters call. They record each use, to compare with the source."""

import ast
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import os
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

PACKAGES = (
    "vllm",
    "flashinfer",
    "aiter",
    "mori",
    "vllm_kunlun",
    "deep_gemm",
    "triton_kernels",
    "humming",
    "liger_kernel",
)


@dataclass
class Call:
    path: str
    args: tuple
    kwargs: dict


@dataclass
class Libraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook. `behaviours` gives, by its name, what a function returns; others return a stand-in."""

    behaviours: dict
    calls: list = field(default_factory=list)
    names: set = field(default_factory=set)

    def find_spec(self, name, path=None, target=None):
        ours = name.partition(".")[0] in PACKAGES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec):
        return Fake(spec.name, self)

    def exec_module(self, module):
        self.names.add(module.__name__)

    def all(self, function):
        return [call for call in self.calls if call.path.endswith("." + function)]

    def one(self, function):
        (call,) = self.all(function)
        return call


class Fake(ModuleType):
    """A module, function, class, instance or enum member, known by its dotted path."""

    def __init__(self, path, libraries):
        super().__init__(path)
        self._libraries = libraries

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "value":
            return self
        self._libraries.names.add(f"{self.__name__}.{name}")
        return self._libraries.behaviours.get(f"class {name}") or Fake(
            f"{self.__name__}.{name}", self._libraries
        )

    def __getitem__(self, key):
        return getattr(self, str(key))

    def __call__(self, *args, **kwargs):
        self._libraries.calls.append(Call(self.__name__, args, kwargs))
        behaviour = self._libraries.behaviours.get(self.__name__.rpartition(".")[2])
        return behaviour(*args, **kwargs) if behaviour else Fake(self.__name__ + "()", self._libraries)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        return False


def member(fake):
    return fake.__name__.rpartition(".")[2]


@functools.cache
def _roots():
    entries = [
        Path(entry) for entry in os.environ.get("MOECHECK_LIBRARY_SOURCES", "").split(os.pathsep) if entry
    ]
    return [zipfile.Path(entry) if entry.suffix == ".whl" else entry for entry in entries]


@functools.cache
def _module(name):
    """Its syntax tree and its package, or None."""
    for root in _roots():
        folder = root.joinpath(*name.split("."))
        for file, package in ((folder / "__init__.py", name), (folder.parent / f"{folder.name}.py", None)):
            if file.exists():
                return ast.parse(file.read_text(encoding="utf-8")), package or name.rpartition(".")[0]
        if folder.is_dir() and folder.exists():
            return ast.Module([], []), name
    return None


def has_source(package):
    return _module(package) is not None


def _statements(body):
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _statements(node.body + node.orelse)
        else:
            yield node


def _named(body, name):
    """The last definition, since overloads come first."""
    for node in reversed(list(_statements(body))):
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        if getattr(node, "name", None) == name or any(getattr(t, "id", None) == name for t in targets):
            return node
    return None


def _in_module(module, name):
    """A module's name, a definition, or None."""
    tree, package = _module(module)
    if node := _named(tree.body, name):
        return node
    for node in _statements(tree.body):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                if origin != module:
                    return _in_module(origin, alias.name)
    if _module(f"{module}.{name}"):
        return f"{module}.{name}"
    return _lazily_imported(module, name) if _named(tree.body, "__getattr__") else None


def _lazily_imported(package, name):
    """A package that imports on demand has the submodules' names as text."""
    texts = {str(node.value) for node in ast.walk(_module(package)[0]) if isinstance(node, ast.Constant)}
    submodules = [f"{package}.{text.lstrip('.')}" for text in texts if re.fullmatch(r"\.?\w+", text)]
    found = (_named(_module(submodule)[0].body, name) for submodule in submodules if _module(submodule))
    return next(filter(None, found), None) if name in texts else None


def definition(path):
    """What the source has under a path; None where it cannot tell, as for what a function returns."""
    found, *rest = path.split(".")
    for part in rest:
        name = part.removesuffix("()")
        if isinstance(found, str):
            submodule = f"{found}.{name}"
            found = (
                submodule
                if name == part and _module(submodule) and part != rest[-1]
                else _in_module(found, name)
            )
        elif isinstance(found, ast.ClassDef):
            owner, found = found, _named(found.body, name)
            if found is None and not any("Enum" in ast.unparse(base) for base in owner.bases):
                return None  # inherited, or set on the instance
        else:
            return None
        assert found is not None, f"the source has no {path}"
    return found


def signature(node, is_method):
    if isinstance(node, ast.ClassDef):
        if constructor := _named(node.body, "__init__"):
            return signature(constructor, is_method=True)
        fields = [(n.target.id, n.value is not None) for n in node.body if isinstance(n, ast.AnnAssign)]
        by_name = any("kw_only=True" in ast.unparse(decorator) for decorator in node.decorator_list)
        return _signature(*(([], fields) if by_name else (fields, [])), None) if fields else None
    if not isinstance(node, ast.FunctionDef):
        return None
    arguments = node.args
    names = [argument.arg for argument in arguments.posonlyargs + arguments.args]
    required = len(names) - len(arguments.defaults)
    is_static = any(ast.unparse(decorator) == "staticmethod" for decorator in node.decorator_list)
    positional = [(name, i >= required) for i, name in enumerate(names)][int(is_method and not is_static) :]
    keywords = [
        (a.arg, d is not None) for a, d in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    ]
    return _signature(positional, keywords, arguments.kwarg)


def _signature(positional, keywords, takes_any):
    kind = inspect.Parameter
    groups = ((kind.POSITIONAL_OR_KEYWORD, positional), (kind.KEYWORD_ONLY, keywords))
    parameters = [
        kind(name, how, default=None if optional else kind.empty)
        for how, group in groups
        for name, optional in group
    ]
    return inspect.Signature(parameters + ([kind(takes_any.arg, kind.VAR_KEYWORD)] if takes_any else []))


def compare_with_source(libraries):
    """Every name used must exist, and every call must bind. Returns the paths of the calls bound."""
    for path in libraries.names:
        if has_source(path.partition(".")[0]):
            definition(path)
    bound = set()
    for call in libraries.calls:
        if not has_source(call.path.partition(".")[0]):
            continue
        path = call.path + ".forward" if call.path.endswith("()") else call.path
        owner = definition(path.rpartition(".")[0])
        expected = signature(definition(path), is_method=isinstance(owner, ast.ClassDef))
        if expected is not None:
            try:
                expected.bind(*call.args, **call.kwargs)
            except TypeError as error:
                raise AssertionError(f"{call.path}: {error}") from None
            bound.add(call.path)
    return bound
