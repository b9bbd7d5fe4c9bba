"""Makes this process the worker of a moecheck command, so that a kernel runs as it is, where it is."""

import contextlib
import os
import select
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from moecheck._declaration import Kernel
from moecheck._worker.server import serve_in_caller

_POLL_SECONDS = 0.005


def run_with_kernel(
    command: Sequence[str], environment: Mapping[str, str], output: IO[bytes], kernel: Kernel, scratch: Path
) -> int:
    """Returns the command's exit code. Only this user may enter `scratch`."""
    variables = {**environment, "_MOECHECK_CALLER": str(scratch)}
    with _listening(scratch) as listener, _settings_kept():
        process = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            while process.poll() is None:
                if select.select([listener], [], [], _POLL_SECONDS)[0]:
                    _serve_one_worker(listener, kernel)
        finally:
            process.terminate()
            process.wait()
    return process.returncode


def _serve_one_worker(listener: socket.socket, kernel: Kernel) -> None:
    # The harness drops a connection whenever it wants a new worker.
    with listener.accept()[0] as relay, contextlib.suppress(ConnectionError, EOFError):
        for descriptor in socket.recv_fds(relay, 1, 1)[1]:
            serve_in_caller(descriptor, kernel)


@contextlib.contextmanager
def _listening(folder: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        # A socket's whole path may be too long for its address.
        descriptor = os.open(folder, os.O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{descriptor}/caller")
        finally:
            os.close(descriptor)
        listener.listen()
        yield listener


@contextlib.contextmanager
def _settings_kept() -> Iterator[None]:
    """A worker turns gradients off and selects its device."""
    import torch

    with (
        torch.no_grad(),
        torch.cuda.device(torch.cuda.current_device() if torch.cuda.is_initialized() else -1),
    ):
        yield
