"""Importing this installs the stand-in for an H100 under the real vLLM, or skips the importing module."""

import os

import pytest

# The stand-in changes torch for the whole process, so an installed vLLM alone does not turn these tests on.
if not os.environ.get("MOECHECK_TEST_VLLM"):
    pytest.skip("needs the real vLLM, which ci/vllm-test installs", allow_module_level=True)

import hopper_on_cpu

hopper_on_cpu.install()

from moecheck._declaration import declaration_of  # noqa: E402
from moecheck.adapters.vllm_layer import moe, triton_moe  # noqa: E402

__all__ = ["DECLARED", "loaded", "moe", "triton_moe"]

DECLARED = declaration_of(moe)


def loaded(case, tactic):
    """The layer with the case's weights, by the worker's steps."""
    tensors, params = case[0], {**case[1], "tactic": tactic}
    DECLARED.accept(tensors, params)
    return DECLARED.prepare(tensors, params)["layer"]
