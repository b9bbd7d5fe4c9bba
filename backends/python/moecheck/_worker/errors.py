"""What an exception says about the kernel, and how the harness is told."""

import dis
import os
import sys
import traceback

from moecheck._authorship import Author, package_of
from moecheck._worker.protocol import Fields

_RAISE = bytes([dis.opmap["RAISE_VARARGS"]])


def is_refusal(error: BaseException, author: Author) -> bool:
    """True for a NotImplementedError from a `raise` statement of the author's, or of moecheck's.

    torch raises the same type for an op that was never built, and libraries for a method that is missing.
    """
    last = error.__traceback__
    if not isinstance(error, NotImplementedError) or last is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    # Native code has no frame, so its exceptions seem to come from the Python call that entered it.
    if last.tb_frame.f_code.co_code[last.tb_lasti : last.tb_lasti + 1] != _RAISE:
        return False
    namespace = last.tb_frame.f_globals
    return package_of(namespace.get("__name__")) == "moecheck" or author.owns(namespace)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def crash_fields(error: Exception) -> Fields:
    """The message has the headline, then the traceback from where the user's code begins."""
    ours = (
        os.path.dirname(__file__),
        os.path.join(os.path.dirname(os.path.dirname(__file__)), "_"),
        "<frozen",
    )
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames or error.__traceback__)).rstrip()
    if isinstance(error, ModuleNotFoundError):
        text += f"\nThe interpreter is {sys.executable}; MOECHECK_PYTHON chooses another."
    if isinstance(error, NotImplementedError):
        text += (
            "\nA library raised this. To refuse a case, raise NotImplementedError in the kernel's own code."
        )
    return {"error": headline(error), "message": f"{headline(error)}\n{text}"}
