"""What only a real NVIDIA GPU can show."""

from pathlib import Path

import pytest
import torch
from conftest import case

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.version.hip, reason="needs an NVIDIA GPU"
)
BACKEND = f"python:{Path(__file__).with_name('gpu_kernels.py')}"


def test_guards_catch_an_unmasked_store_and_leave_triton_and_graphs_alone(moecheck_cli):
    results = moecheck_cli("check", f"{BACKEND}:declared", "--shrink", "0", case()).by_tactic()
    for tactic in ("triton", "autotuned", "custom_op", "compiled"):
        assert results[tactic]["status"] == "pass", results[tactic]
        assert {"allocation-guards", "graph-canaries"} <= set(results[tactic]["checks"])
    for tactic in ("overruns", "overruns_in_op"):
        assert results[tactic]["status"] == "fail" and "guard" in results[tactic]["message"], results[tactic]


@pytest.mark.parametrize("function", ["declared", "plain"])
def test_a_timed_point_has_the_gpu_and_its_clocks(moecheck_cli, function):
    run = moecheck_cli("bench", f"{BACKEND}:{function}", case())
    assert run.code == 0, run.text
    (point,) = run.results
    assert point["device"] == torch.cuda.get_device_name()
    assert point["clock_mhz"] > 0 and point["memory_clock_mhz"] > 0 and point["cold_cache"]
    assert point.get("graph", False) == (function == "declared")


def test_work_on_the_default_stream_is_caught(moecheck_cli):
    results = moecheck_cli("check", f"{BACKEND}:streams", "--shrink", "0", case()).by_tactic()
    assert results["current"]["status"] == "pass", results["current"]
    assert {"side-stream", "soak", "weights-rewritten"} <= set(results["current"]["checks"])
    assert results["default"]["failure"]["property"] == "side-stream", results["default"]
