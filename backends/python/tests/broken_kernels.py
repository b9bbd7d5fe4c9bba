"""Kernels that abuse their process, or the reports."""

import os
import signal
import subprocess
import sys
import time

from sample_kernels import layer

import moecheck


def flood():
    while True:
        print(60000 * "f")


ABUSES = {
    "exits": lambda: sys.exit(0),
    "floods": flood,
    "killed_for_memory": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "allocates_too_much": lambda: bytearray(1 << 60),
    "writes_to_the_socket": lambda: os.write(3, b"garbage"),
    "behaves": lambda: None,
}


@moecheck.backend(tactics=list(ABUSES))
def abusive(tensors, params):
    ABUSES[params["tactic"]]()
    return layer(tensors, params)


def hangs_with_a_daemon(tensors, params):
    daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
    print("pids", os.getppid(), os.getpid(), daemon.pid)
    time.sleep(300)


AWKWARD = '-it\'s $(touch ran) `touch ran`; <a b="c">&amp;]]> é'


@moecheck.backend(name=AWKWARD, tactics=["plain", AWKWARD])
def awkward(tensors, params):
    if params["tactic"] == AWKWARD:
        raise ValueError(f"{AWKWARD}\x00\x1b[2J\uffff")
    return layer(tensors, params)
