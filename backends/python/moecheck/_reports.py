"""What a kernel tells the harness while it runs. Outside a worker, nobody listens."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Implementation:
    name: str
    config: str | None
    fell_back: bool


class _Listeners:
    def __init__(self) -> None:
        self.implementations: list[Implementation] | None = None
        self.on_compiling: Callable[[str | None], None] = lambda what: None
        self.compiling: list[str] = []
        self.lock = threading.Lock()


_listeners = _Listeners()


def ran(implementation: str, config: str | None = None, fell_back: bool = False) -> None:
    """Tells moecheck which implementation ran this call, and with which tiles or tuned row as `config`.

    Set `fell_back` if it is not the one that the tactic asks for. The result is then unsupported.
    """
    if _listeners.implementations is not None:
        _listeners.implementations.append(Implementation(implementation, config, fell_back))


@contextlib.contextmanager
def compiling(what: str) -> Iterator[None]:
    """Time in this block counts against `--compile-timeout`, and not against the call's limit."""
    with _listeners.lock:
        _listeners.compiling.append(what)
        _listeners.on_compiling(what)
    try:
        yield
    finally:
        with _listeners.lock:
            _listeners.compiling.remove(what)
            _listeners.on_compiling(_listeners.compiling[-1] if _listeners.compiling else None)


@contextlib.contextmanager
def noting_implementations(noted: list[Implementation]) -> Iterator[None]:
    before, _listeners.implementations = _listeners.implementations, noted
    try:
        yield
    finally:
        _listeners.implementations = before


@contextlib.contextmanager
def watching_compilation(listener: Callable[[str | None], None]) -> Iterator[None]:
    """`listener` gets what is being compiled whenever that changes, and None when nothing is."""
    with _listeners.lock:
        before, _listeners.on_compiling = _listeners.on_compiling, listener
    try:
        yield
    finally:
        with _listeners.lock:
            _listeners.on_compiling = before
