"""The profile fields that the adapters declare for vLLM's kernels, on moecheck's reference."""

import torch

import moecheck
from moecheck.adapters._vllm_arithmetic import masked_silu


def test_the_masked_quantizer_is_the_kernels_logarithm_in_bfloat16():
    """On an H200, the kernel gave the declared scale for each of these peaks."""
    peaks = (torch.arange(-33.0, 60).exp2()[:, None] * (1 + torch.arange(128) / 128)).flatten().bfloat16()
    unrounded = peaks * torch.tensor(1 / 448).bfloat16()
    expected = unrounded.double().log2().bfloat16().float().ceil().exp2()
    assert (expected < unrounded).any()

    params = {"op": "quantize", "scheme": "fp8_block"}
    profile = {"name": "exact", "x_quant": masked_silu()["act_quant"]}
    scales = moecheck.reference({"x": peaks[:, None].repeat(1, 128)}, params, profile)["scale"]
    assert torch.equal(scales.flatten(), expected)
