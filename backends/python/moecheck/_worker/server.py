"""Answers the harness. It does not import torch until it must, so that it can say when torch is missing."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import signal
from bdb import BdbQuit
from collections.abc import Callable
from typing import TYPE_CHECKING

from moecheck._authorship import Author
from moecheck._declaration import Kernel, declaration_of, kernel_name
from moecheck._reports import watching_compilation
from moecheck._worker.errors import crash_fields, first_line, is_refusal
from moecheck._worker.loaded_files import loaded_paths
from moecheck._worker.loading import load_kernel, require
from moecheck._worker.protocol import WORKER_SOCKET, Channel, Fields, Refusal, Reply, Request

if TYPE_CHECKING:
    from moecheck._worker.session import Session


def serve(source: str, function: str) -> None:
    faulthandler.enable()  # a crash in native code then shows where Python was
    if "MOECHECK_RANKS" in os.environ:
        faulthandler.register(signal.SIGUSR1)  # and a rank that hangs is asked to show it
    _Server(lambda: load_kernel(source, function), function).serve(WORKER_SOCKET)


def serve_in_caller(descriptor: int, kernel: Kernel) -> None:
    # All that the caller has imported would count as the kernel's code, so none is listed.
    _Server(lambda: kernel, kernel_name(kernel), list).serve(descriptor)


class _Server:
    _kernel: Kernel

    def __init__(
        self, load: Callable[[], Kernel], name: str, loaded: Callable[[], list[str]] = loaded_paths
    ) -> None:
        self._load = load
        self._name = name
        self._loaded = loaded
        self._author = Author()
        self._session: Session | None = None

    def serve(self, descriptor: int) -> None:
        with contextlib.closing(Channel(descriptor)) as channel:
            for request in channel.requests():
                with watching_compilation(functools.partial(channel.send_compiling, request)):
                    reply = self._answer(request)
                channel.send(request, reply)

    def _answer(self, request: Request) -> Reply:
        try:
            if request.command == "loaded":
                return Reply({"paths": "\n".join(self._loaded())})
            if self._session is not None:
                return self._session.answer(request)
            return Reply(self._describe() if request.command == "describe" else self._open(request))
        except Refusal as refusal:
            return Reply(refusal.fields, status=refusal.status)
        except BdbQuit:
            raise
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
        self._kernel = self._load()
        self._author = Author(self._kernel)
        declared = declaration_of(self._kernel)
        return {
            "name": declared.name or self._name,
            "version": declared.version,
            "tactics": None if callable(declared.tactics) else ",".join(declared.tactics),
            "tactics_by_case": callable(declared.tactics),
            "tuning_tables": declared.tuning_tables is not None,
            "prepares_by_tactic": declared.prepare is not None,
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
