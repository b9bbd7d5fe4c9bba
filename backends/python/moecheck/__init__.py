"""Checks fused Mixture-of-Experts kernels against a bit-exact CPU reference.

Importing this package does not import torch; `moecheck.tensors` does.
"""

from moecheck._declaration import backend
from moecheck._marks import mark
from moecheck._program import include_dir
from moecheck._recording import record
from moecheck._testing import CheckFailed, check, reference

__all__ = ["CheckFailed", "backend", "check", "include_dir", "mark", "record", "reference"]
