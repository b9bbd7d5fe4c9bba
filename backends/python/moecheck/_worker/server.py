"""Answers the harness. It does not import torch until it must, so that it can say when torch is missing."""

from __future__ import annotations

import faulthandler
import os
import signal
from typing import TYPE_CHECKING

from moecheck._authorship import Author
from moecheck._declaration import Kernel, declaration_of
from moecheck._worker.errors import crash_fields, first_line, is_refusal
from moecheck._worker.loaded_files import loaded_paths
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
        self._author = Author()
        self._session: Session | None = None

    def answer(self, request: Request) -> Reply:
        try:
            if request.command == "loaded":
                return Reply({"paths": "\n".join(loaded_paths())})
            if self._session is not None:
                return self._session.answer(request)
            return Reply(self._describe() if request.command == "describe" else self._open(request))
        except Refusal as refusal:
            return Reply(refusal.fields, status=refusal.status)
        except Exception as error:
            if is_refusal(error, self._author):
                reason = first_line(error) or "it raised NotImplementedError"
                return Reply({"message": reason}, status="unsupported")
            fields = crash_fields(error)
            # Starting again costs the import of torch, which an ordinary exception does not call for.
            if self._session is not None and self._session.is_healthy():
                return Reply({**fields, "healthy": True}, status="returned_error")
            return Reply(fields, status="error")

    def _describe(self) -> Fields:
        self._kernel = load_kernel(self._source, self._function)
        self._author = Author(self._kernel)
        declared = declaration_of(self._kernel)
        return {
            "name": declared.name or self._function,
            "version": declared.version,
            "tactics": ",".join(declared.tactics),
            "deterministic": declared.deterministic,
            "batch_invariant": declared.batch_invariant,
            "in_place": declared.in_place,
            "collective": declared.collective,
            "features": ",".join(declared.features),
            "layout": declared.layout,
            "multiple.hidden": declared.hidden_multiple,
            "multiple.intermediate": declared.intermediate_multiple,
            **{f"max.{size}": limit for size, limit in (declared.limits or {}).items()},
            "repeated_slots": declared.repeated_slots,
            "empty_slots": declared.empty_slots,
        }

    def _open(self, request: Request) -> Fields:
        declared = declaration_of(self._kernel)
        versions = dict.fromkeys(require(library) for library in (*declared.requires, "torch"))
        from moecheck._worker.session import Session

        session = Session(self._kernel, request.options["device_index"])
        fields = {**session.device.describe(), "version": declared.version or ", ".join(versions)}
        self._session = session
        return fields
