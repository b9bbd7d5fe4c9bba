"""The adapter for the program's worker, on the stand-in for an H100."""

import hopper_on_cpu

hopper_on_cpu.install()

from moecheck.adapters.vllm_layer import moe, triton_moe  # noqa: E402

__all__ = ["moe", "triton_moe"]
