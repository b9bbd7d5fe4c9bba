"""The worker's end of the protocol that harness/backend/protocol/messages.h describes.

Only a Python worker sends these fields:

  allocations_guarded      after run and end_timing: what the kernel allocated through torch had guards
  damaged_allocation       after those and replay: describes one whose guards changed, with `damaged_offset`,
                           the first such byte from its start, and `damaged_bytes`, its size
  used.FIELD               after accept too: as `open` describes a device, the accelerator that a kernel has
                           used without declaring it. Timing and `ceilings` are then that device's
  error                    with a failure: the exception's type, and the first line of its text

Like the C worker, it answers `loaded` with `paths`, one on each line, and before a `sample` it copies
`fresh_bytes` at `fresh_offset` of the input `fresh` from the frame.
"""

import json
import math
import os
import socket
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

WORKER_SOCKET = 3
_LENGTH = struct.Struct("<I")

Fields = dict[str, Any]


class Refusal(Exception):  # noqa: N818
    """Ends a request with a status other than "ok"."""

    def __init__(self, status: str, message: str, *, error: str | None = None, healthy: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.fields: Fields = {"message": message, "error": error, **({"healthy": True} if healthy else {})}


@dataclass(frozen=True)
class Region:
    """A tensor's place in a memory file: `bytes` at `offset`, with `guard` bytes before and after."""

    name: str
    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int
    bytes: int
    guard: int

    @property
    def extent(self) -> slice:
        return slice(self.offset - self.guard, self.offset + self.bytes + self.guard)


@dataclass(frozen=True)
class Request:
    id: int
    command: str
    options: Fields
    params: Fields
    weights: list[Region]
    inputs: list[Region]
    outputs: list[Region]
    workspace: Region
    file: int  # -1 if none came; closed once the request is answered


@dataclass
class Reply:
    fields: Fields = field(default_factory=dict)
    samples: list[float] = field(default_factory=list)
    status: str = "ok"


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._socket.settimeout(None)

    def close(self) -> None:
        self._socket.close()

    def requests(self) -> Iterator[Request]:
        """Until the harness closes the socket."""
        while True:
            prefix, files, _, _ = socket.recv_fds(self._socket, _LENGTH.size, 1)
            if not prefix:
                return
            for file in files:
                os.set_inheritable(file, False)
            (length,) = _LENGTH.unpack(prefix + self._read(_LENGTH.size - len(prefix)))
            yield _decode(json.loads(self._read(length)), files[0] if files else -1)
            for file in files:
                os.close(file)

    def send(self, request: Request, reply: Reply) -> None:
        fields = {key: _encode_value(value) for key, value in reply.fields.items() if value is not None}
        message = {"id": request.id, "status": reply.status, "fields": fields, "samples": reply.samples}
        text = json.dumps(message, ensure_ascii=False).encode(errors="replace")
        self._socket.sendall(_LENGTH.pack(len(text)) + text)

    def send_compiling(self, request: Request, what: str | None) -> None:
        self.send(request, Reply({"what": what}, status="compiling"))

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            piece = self._socket.recv(count - len(data))
            if not piece:
                raise EOFError("the harness stopped in the middle of a request")
            data += piece
        return data


def _encode_value(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": str(value)}
    return value if isinstance(value, bool | int | float | str) else str(value)


def _decode_fields(fields: Mapping[str, Any]) -> Fields:
    return {
        key: float(value["__float__"]) if isinstance(value, dict) else value for key, value in fields.items()
    }


def _decode(message: Mapping[str, Any], file: int) -> Request:
    def regions(key: str) -> list[Region]:
        return [Region(**region) for region in message[key]]

    return Request(
        id=message["id"],
        command=message["command"],
        options=_decode_fields(message["options"]),
        params=_decode_fields(message["params"]),
        weights=regions("weights"),
        inputs=regions("inputs"),
        outputs=regions("outputs"),
        workspace=Region(**message["workspace"]),
        file=file,
    )
