"""Answers the harness. It does not import torch until it must, so that it can say when torch is missing."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import traceback
from typing import TYPE_CHECKING

from moecheck._declaration import Kernel, declaration_of
from moecheck._worker.loading import load_kernel, require
from moecheck._worker.protocol import Channel, Fields, Refusal, Reply, Request

if TYPE_CHECKING:
    from moecheck._worker.session import Session


def serve(source: str, function: str) -> None:
    faulthandler.enable()  # a crash in native code then shows where Python was
    if "MOECHECK_RANKS" in os.environ:
        faulthandler.register(signal.SIGUSR1)  # and a rank that hangs is asked to show it
    channel = Channel()
    server = _Server(source, function)
    for request in channel.requests():
        channel.send(request, server.answer(request))


class _Server:
    _kernel: Kernel

    def __init__(self, source: str, function: str) -> None:
        self._source = source
        self._function = function
        self._session: Session | None = None

    def answer(self, request: Request) -> Reply:
        try:
            if self._session is not None:
                return self._session.answer(request)
            return Reply(self._describe() if request.command == "describe" else self._open(request))
        except Refusal as refusal:
            return Reply(refusal.fields, status=refusal.status)
        except NotImplementedError as error:
            reason = str(error).strip().partition("\n")[0] or "it raised NotImplementedError"
            return Reply({"message": reason}, status="unsupported")
        except Exception as error:
            fields: Fields = {"message": _traceback_of(error)}
            # Starting again costs the import of torch, which an ordinary exception does not call for.
            if self._session is not None and self._session.is_healthy():
                return Reply({**fields, "healthy": True}, status="returned_error")
            return Reply(fields, status="error")

    def _describe(self) -> Fields:
        self._kernel = load_kernel(self._source, self._function)
        declared = declaration_of(self._kernel)
        return {
            "name": declared.name or self._function,
            "version": declared.version,
            "tactics": ",".join(declared.tactics),
            "deterministic": declared.deterministic,
            "batch_invariant": declared.batch_invariant,
            "in_place": declared.in_place,
            "collective": declared.collective,
            "layout": declared.layout,
            "multiple.hidden": declared.hidden_multiple,
            "multiple.intermediate": declared.intermediate_multiple,
        }

    def _open(self, request: Request) -> Fields:
        declared = declaration_of(self._kernel)
        versions = dict.fromkeys(require(library) for library in (*declared.requires, "torch"))
        from moecheck._worker.session import Session

        session = Session(self._kernel, request.options["device_index"])
        fields = {**session.device.describe(), "version": declared.version or ", ".join(versions)}
        self._session = session
        return fields


def _traceback_of(error: Exception) -> str:
    """The exception's last line first, then its traceback from where the user's code begins."""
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
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}\n{text}"
