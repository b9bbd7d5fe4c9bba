"""Correct kernels that share no code with the reference: a failure here is a false alarm."""

from collections import Counter
from pathlib import Path

import pytest

BACKEND = f"python:{Path(__file__).parent / 'independent_kernels' / 'families.py'}"
WIDE = {"bf16", "fp16", "mxfp4_a16", "int4_a16"}
FP8 = {"fp8_tensor", "fp8_channel", "fp8_block"}
MX = {"mxfp8", "mxfp4", "mxfp4_a8"}
SCHEMES = {
    "float64": WIDE | FP8 | MX | {"nvfp4", "int8"},
    "eager": WIDE | MX | {"nvfp4"},
    "triton": FP8 | {"bf16", "fp16", "int4_a16", "int8"},
    "deepgemm": MX | {"bf16", "mxfp4_a16", "fp8_tensor", "fp8_block", "nvfp4"},
    "marlin": WIDE,
    "aiter": FP8 | MX | {"bf16", "fp16", "int8"},
}
ROUTING_KERNELS = {"float64", "eager", "triton", "deepgemm"}
# All of smoke takes each kernel two minutes, so each takes a few schemes, and together they take all.
CHECKED = {
    "float64": ["fp8_tensor_fnuz", "fp8_channel", "nvfp4_token"],
    "eager": ["bf16", "nvfp4"],
    "triton": ["fp8_block", "int8", "int4_a8"],
    "deepgemm": ["fp8_tensor", "mxfp8"],
    "marlin": ["fp16", "int4_a16", "mxfp4_a16", "nvfp4_a16"],
    "aiter": ["mxfp4", "mxfp4_a8", "fp8_tensor_fnuz"],
}


def test_every_standard_scheme_has_three_kernels_and_is_checked():
    kernels = Counter(scheme for schemes in SCHEMES.values() for scheme in schemes)
    assert len(kernels) == 12
    assert min(kernels.values()) >= 3
    assert set(kernels) <= {scheme for schemes in CHECKED.values() for scheme in schemes}


@pytest.mark.parametrize("kernel", SCHEMES)
def test_a_correct_kernel_passes_smoke(moecheck_cli, kernel):
    schemes = ",".join(CHECKED[kernel])
    run = moecheck_cli("check", f"{BACKEND}:{kernel}", "--suite", "smoke", "--scheme", schemes)
    assert run.code == 0, run.text
    passed = [result for result in run.results if result["status"] == "pass"]
    assert {result["scheme"] for result in passed} == set(CHECKED[kernel]), run.text
    assert {"probe", "lattice", "bounded"} <= {result["verdict"] for result in passed}
    assert any("route=logits" in result["case"] for result in passed) == (kernel in ROUTING_KERNELS)
