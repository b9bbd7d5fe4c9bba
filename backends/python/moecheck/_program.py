"""Finds the compiled parts that belong to this copy of the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _installed(*candidates: str) -> Path:
    # Links are not followed: a build tree links to the package's source.
    package = Path(os.path.abspath(__file__)).parent
    # In a wheel the prefix is the package; elsewhere the package is PREFIX/lib/moecheck/python/moecheck.
    for prefix in (package, *package.parents[3:4]):
        for candidate in candidates:
            if (prefix / candidate).is_file():
                return prefix / candidate
    raise FileNotFoundError(
        f"there is no {candidates[0]} for the package in {package}: install moecheck with pip, "
        "or build it and put build/lib/moecheck/python on PYTHONPATH"
    )


def program() -> Path:
    return _installed("bin/moecheck", "moecheck")


def entry_library() -> Path:
    return _installed("lib/moecheck/python-entry/entry.so")


def include_dir() -> Path:
    """The folder to give a C compiler, so that it finds <moecheck/backend.h>."""
    return _installed("include/moecheck/backend.h").parents[1]


def main() -> NoReturn:
    # Python ignores these, and exec would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program(), ["moecheck", *sys.argv[1:]])
