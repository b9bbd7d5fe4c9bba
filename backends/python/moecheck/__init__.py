"""Checks fused Mixture-of-Experts kernels against a bit-exact CPU reference.

Importing this package does not import torch; `moecheck.tensors` does.
"""

from moecheck._assertion import Inconclusive, WeakCheck, WrongOutput, assert_correct, reference
from moecheck._commands import CheckFailed, bench, check, fuzz, identify
from moecheck._declaration import TunedRow, backend
from moecheck._fused_moe import fused_moe
from moecheck._marks import mark
from moecheck._program import include_dir
from moecheck._recording import record
from moecheck._reports import compiling, ran
from moecheck._saved_case import load

__all__ = [
    "CheckFailed",
    "Inconclusive",
    "TunedRow",
    "WeakCheck",
    "WrongOutput",
    "assert_correct",
    "backend",
    "bench",
    "check",
    "compiling",
    "fused_moe",
    "fuzz",
    "identify",
    "include_dir",
    "load",
    "mark",
    "ran",
    "record",
    "reference",
]
