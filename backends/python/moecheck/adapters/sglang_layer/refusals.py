"""Tells SGLang's refusals from its failures."""

import contextlib
import dis
import functools
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, cast

_RAISE = dis.opmap["RAISE_VARARGS"]
_Function = TypeVar("_Function", bound=Callable[..., object])


def is_refusal(error: BaseException) -> bool:
    """True for a `raise` or `assert` of SGLang's or Humming's own, and for a package that is not installed.

    What torch or native code raises is a crash, and so is a kernel that does not compile.
    """
    if isinstance(error, ImportError):
        return isinstance(error.__cause__ or error, ModuleNotFoundError)
    if not isinstance(error, ValueError | AssertionError | RuntimeError):
        return False
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    package, *modules = last.tb_frame.f_globals.get("__name__", "").split(".")
    is_raise = last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE
    return is_raise and package in ("sglang", "humming") and "jit" not in modules


def reason_of(error: BaseException) -> str:
    """Returns the error's message, or the statement that raised it if it has none."""
    return " ".join(str(error).split()) or str(traceback.extract_tb(error.__traceback__)[-1].line)


@contextlib.contextmanager
def passing_on() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_refusal(error):
            raise NotImplementedError(reason_of(error)) from error
        raise


def cached(function: _Function) -> _Function:
    """Works like functools.cache, but remembers a refusal too."""
    results: dict[Hashable, object] = {}
    reasons: dict[Hashable, str] = {}

    @functools.wraps(function)
    def remembering(*arguments: Hashable) -> object:
        if arguments not in results and arguments not in reasons:
            try:
                with passing_on():
                    results[arguments] = function(*arguments)
            except NotImplementedError as refusal:
                if not is_ours(refusal):
                    raise
                reasons[arguments] = str(refusal)
        if arguments in reasons:
            raise NotImplementedError(reasons[arguments])
        return results[arguments]

    return cast(_Function, remembering)


def is_ours(error: BaseException) -> bool:
    """True for the adapter's own refusal. torch raises the same type for an op that was never built."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    return isinstance(error, NotImplementedError) and str(frame.f_globals.get("__name__")).startswith(
        "moecheck."
    )
