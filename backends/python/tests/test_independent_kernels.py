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
# These scale an e4m3fnuz tensor to 240, as AITER does. The only dynamic per-tensor scales tried are to 224.
FULL_RANGE_KERNELS = ("float64", "aiter")


def is_known_false_alarm(kernel, result):
    dynamic = "scales=static" not in result["case"]
    return kernel in FULL_RANGE_KERNELS and result.get("scheme") == "fp8_tensor_fnuz" and dynamic


def test_every_scheme_has_three_kernels():
    kernels = Counter(scheme for schemes in SCHEMES.values() for scheme in schemes)
    assert len(kernels) == 12
    assert min(kernels.values()) >= 3


@pytest.mark.parametrize("kernel", SCHEMES)
def test_a_correct_kernel_passes_smoke(moecheck_cli, kernel):
    run = moecheck_cli("check", f"{BACKEND}:{kernel}", "--suite", "smoke", "--shrink", "0")
    results = [result for result in run.results if not is_known_false_alarm(kernel, result)]
    assert {result["status"] for result in results} <= {"pass", "unsupported", "skipped"}, run.text

    passed = [result for result in results if result["status"] == "pass"]
    passes = Counter(result["scheme"].removesuffix("_fnuz") for result in passed)
    assert set(passes) == SCHEMES[kernel], run.text
    assert min(passes.values()) >= 7, passes
    assert passes["bf16"] >= 40, passes
    assert any("route=logits" in result["case"] for result in passed) == (kernel in ROUTING_KERNELS)


@pytest.mark.xfail(strict=True, reason="no legal variant scales an e4m3fnuz tensor to 240 dynamically")
@pytest.mark.parametrize("kernel", FULL_RANGE_KERNELS)
def test_a_dynamic_tensor_scale_may_use_all_of_e4m3fnuz(moecheck_cli, kernel):
    case = "fp8_tensor_fnuz experts=4 top_k=2 hidden=256 intermediate=128 tokens=19 seed=6"
    run = moecheck_cli("check", f"{BACKEND}:{kernel}", case, "--shrink", "0")
    assert run.column("status") == ["pass"], run.text
