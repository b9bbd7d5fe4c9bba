import contextlib
from collections.abc import Callable, Iterator

_listeners: list[Callable[[str], None]] = []


def mark(stage: str) -> None:
    """Says that all the work of `stage` is now queued, so that `bench` can time a kernel's stages."""
    for listener in _listeners:
        listener(stage)


@contextlib.contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
