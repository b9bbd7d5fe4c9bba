"""Describes a kernel with all that its code reaches."""

import collections
import contextlib
import enum
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from moecheck._authorship import Author, members_of, package_of
from moecheck._declaration import backend
from moecheck._identity.bytecode import imports_in, is_stale, names_in, nested_code, written_by
from moecheck._identity.patches import is_mock, patches_in
from moecheck._identity.value import UNDEFINED, Value, shortened

_PLAIN = (bool, int, float, complex, str, bytes, type(None), range, slice)
_DEEPEST = 16
_LARGEST_HASHED_BYTES = 1 << 20  # a larger tensor is taken for scratch memory
# Where a library's object keeps what it wraps: those of Triton, torch.library, functools and moecheck.
_WRAPPED = ("fn", "value", "_init_fn", "__wrapped__", "_moecheck_declaration")


@dataclass
class Snapshot:
    kernel: Value = UNDEFINED
    # What the code names, by the module or class that holds it, and then by name.
    scopes: dict[str, dict[str, Value]] = field(default_factory=dict)
    patches: dict[str, str] = field(default_factory=dict)
    code: set[str] = field(default_factory=set)  # the labels of the author's functions
    state: set[str] = field(default_factory=set)  # the variables that they write
    imports: set[str] = field(default_factory=set)  # the modules that they import when they run


def snapshot_of(kernel: object) -> Snapshot:
    return _Walk(kernel).snapshot


class _Walk:
    """Follows every name in the author's code into every module that it reaches, until nothing is new."""

    def __init__(self, kernel: object) -> None:
        self.snapshot = Snapshot()
        self._author = Author(kernel)
        self._names: set[str] = set()
        self._functions: set[FunctionType] = set()
        self._modules: dict[int, Mapping[str, Any]] = {}
        self._classes: set[type] = set()
        self._packages = {"torch"}
        self._open: set[int] = set()

        self.snapshot.kernel = self._describe(kernel)
        self._follow_names(every_function=False)
        self.snapshot.state |= {name for code in self._called_code() for name in written_by(code)}
        if "ops" in self._names:  # torch.ops finds an op by a string, so any function may be its body
            self._follow_names(every_function=True)
        self.snapshot.patches = dict(patches_in(self._packages, self._author))

    def _follow_names(self, *, every_function: bool) -> None:
        size = None
        while size != (size := (len(self._names), len(self._modules), len(self._classes))):
            for members in list(self._modules.values()):
                if every_function and self._author.owns(members):
                    self._names |= {name for name, value in members.items() if self._may_be_op(name, value)}
                self._add_globals(members)
            for kind in list(self._classes):
                self._add_class(kind)

    def _may_be_op(self, name: str, value: object) -> bool:
        if issubclass(type(value), ModuleType):
            return self._author.owns(members_of(value))
        is_function = type(value) is FunctionType or "_init_fn" in members_of(value)
        return is_function and not name.startswith(("test", "__"))

    def _called_code(self) -> Iterator[CodeType]:
        """Leaves out constructors, and methods that nothing names, such as a test's setter."""
        for function in self._functions:
            owner, _, name = function.__qualname__.rpartition(".")
            is_method = bool(owner) and not owner.endswith("<locals>")
            if not is_method or name in self._names or name in ("__call__", "forward"):
                yield function.__code__

    def _add_globals(self, members: Mapping[str, Any]) -> None:
        owned = self._author.owns(members)
        is_standard = package_of(members.get("__name__")) in sys.stdlib_module_names
        scope = self.snapshot.scopes.setdefault(self._name_of(members), {})
        for name in sorted(self._names - scope.keys()):
            if name not in members:
                if owned:
                    scope[name] = UNDEFINED
                continue
            value = members[name]
            # A library's other data is state of its own, such as sys.argv.
            is_constant = type(value) in _PLAIN and not is_standard
            if owned or is_constant or callable(value) or issubclass(type(value), ModuleType):
                scope[name] = self._describe(value)

    def _add_class(self, kind: type) -> None:
        module = self._name_of(members_of(sys.modules.get(kind.__module__)))
        scope = self.snapshot.scopes.setdefault(f"{kind.__qualname__} of {module}", {})
        if not scope:
            members = {n: v for n, v in vars(kind).items() if n[:2] != "__" or type(v) is FunctionType}
            scope |= self._describe_all({**members, "__bases__": kind.__bases__})

    def _add_module(self, members: Mapping[str, Any]) -> None:
        self._modules[id(members)] = members
        self._packages.add(package_of(members.get("__name__")))

    def _add_function(self, function: FunctionType) -> None:
        self._functions.add(function)
        self._add_module(function.__globals__)
        names = names_in(function.__code__)
        self._names |= names
        self.snapshot.code |= set(map(_label_of, nested_code(function.__code__)))
        for level, name in imports_in(function.__code__):
            with contextlib.suppress(ImportError):
                full = importlib.util.resolve_name(
                    "." * level + name, function.__globals__.get("__package__")
                )
                for module in {full, package_of(full), *(f"{full}.{n}" for n in names)} & sys.modules.keys():
                    self._add_module(members_of(sys.modules[module]))
                    self.snapshot.imports.add(module)

    def _name_of(self, members: Mapping[str, Any]) -> str:
        """The author's go by their files, since a worker may import one under another name."""
        file = members.get("__file__")
        return os.path.realpath(file) if file and self._author.owns(members) else str(members.get("__name__"))

    def _owns_class(self, kind: type) -> bool:
        return self._author.owns(members_of(sys.modules.get(str(vars(kind).get("__module__")))))

    def _describe_all(self, members: Mapping[str, Any]) -> dict[str, Value]:
        return {name: self._describe(value) for name, value in list(members.items())}

    def _describe(self, value: Any) -> Value:
        if type(value) in _PLAIN:
            return Value(shortened(ascii(value)), kind="data" if value else "blank")
        if id(value) in self._open or len(self._open) > _DEEPEST:
            return Value("...")
        self._open.add(id(value))
        described = (
            self._as_code(value) or self._as_container(value) or _as_data(value) or self._as_object(value)
        )
        self._open.remove(id(value))
        return described

    def _as_code(self, value: Any) -> Value | None:
        kind = type(value)
        if is_mock(value):
            return Value("mock", kind="code")
        if kind is FunctionType:
            return self._as_function(value)
        if kind is BuiltinFunctionType:
            return Value(value.__name__)
        if issubclass(kind, ModuleType):
            self._add_module(members_of(value))
            return Value(self._name_of(members_of(value)), kind="module")
        if issubclass(kind, type):
            if self._owns_class(value):
                self._classes.add(value)
            return Value(f"class {value.__qualname__}")
        if issubclass(kind, functools.partial):
            return Value(
                "partial", self._describe_all({n: getattr(value, n) for n in ("func", "args", "keywords")})
            )
        if kind is functools.cached_property:
            self.snapshot.state.add(value.attrname)
            return self._describe(value.func)
        if kind is MethodType:
            return Value("method", self._describe_all({"func": value.__func__, "self": value.__self__}))
        if kind in (staticmethod, classmethod, property):
            return self._describe(value.fget if kind is property else value.__func__)
        return None

    def _as_function(self, function: FunctionType) -> Value:
        code, parts = function.__code__, _closure_of(function)
        if not self._author.owns(function.__globals__):
            self._packages.add(package_of(function.__globals__.get("__name__")))
            parts = {name: value for name, value in parts.items() if type(value) is FunctionType}
            parts |= {name: value for name, value in vars(function).items() if name in _WRAPPED}
            # Only the author's parts count: importing torch._dynamo wraps some of torch's own functions.
            described = self._describe_all(parts)
            return Value(function.__name__, {n: part for n, part in described.items() if any(part.code())})
        if function not in self._functions:
            self._add_function(function)
        parts |= {"defaults": function.__defaults__, **(function.__kwdefaults__ or {}), **vars(function)}
        edited = ", edited since" if is_stale(code) else ""
        return Value(_label_of(code) + edited, self._describe_all(parts), "code")

    def _as_container(self, value: Any) -> Value | None:
        kind = type(value)
        if issubclass(kind, dict):
            items = {f"[{self._describe(key).in_one_line()}]": item for key, item in list(dict.items(value))}
        elif issubclass(kind, set | frozenset):
            items = {f"[{self._describe(item).in_one_line()}]": item for item in list(value)}
        elif issubclass(kind, list | tuple | collections.deque):
            items = {f"[{index}]": item for index, item in enumerate(value)}
        else:
            return None
        return Value(kind.__qualname__, self._describe_all(items), "data" if items else "blank")

    def _as_object(self, value: Any) -> Value:
        kind, members, torch = type(value), members_of(value), sys.modules.get("torch")
        if "_orig_mod" in members.get("_modules", ()):  # the rest is torch.compile's own state
            return self._describe(members["_modules"])
        is_torch_module = torch is not None and issubclass(kind, torch.nn.Module)
        if self._owns_class(kind) or kind in (SimpleNamespace, backend) or is_torch_module:
            slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
            members = {**members, **{name: getattr(value, name) for name in slots if hasattr(value, name)}}
            return Value(self._describe(kind).label, self._describe_all(members))
        self._packages.add(package_of(kind.__module__))
        wrapped = {name: members[name] for name in _WRAPPED if name in members}
        return Value(f"{kind.__qualname__} {members.get('__name__', '')}", self._describe_all(wrapped))


def _as_data(value: Any) -> Value | None:
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, enum.Enum):
        return Value(f"{kind.__qualname__}.{value.name}")
    if issubclass(kind, PurePath) or (torch and kind in (torch.dtype, torch.device)):
        return Value(ascii(value))
    if torch and issubclass(kind, torch.Tensor):
        data = b""
        if value.layout == torch.strided and not value.is_meta and value.nbytes <= _LARGEST_HASHED_BYTES:
            from moecheck._dtypes import as_bytes

            data = bytes(as_bytes(value.detach().cpu()).tolist())
    elif kind.__module__ == "numpy" and hasattr(kind, "tobytes"):
        data = value.tobytes() if value.nbytes <= _LARGEST_HASHED_BYTES else b""
    else:
        return None
    label = f"{value.dtype} {list(value.shape)} {hashlib.sha256(data).hexdigest()}"
    return Value(label, kind="blank" if 0 in value.shape else "data")


def _label_of(code: CodeType) -> str:
    return f"{code.co_name} at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"


def _closure_of(function: FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it was never set
            cells[name] = cell.cell_contents
    return cells
