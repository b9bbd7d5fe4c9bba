import json
import os
import subprocess
import sys
from pathlib import Path

from conftest import case

TESTS = """
import pytest, moecheck
from ordinary_kernels import fused_experts

@pytest.mark.parametrize("gain", [1, 2])
@pytest.mark.moecheck(suite="suite.json")
def test_kernel(moe_case, gain):
    moe_case.check(moecheck.fused_moe(lambda *arguments: gain * fused_experts(*arguments)), shrink=0)

@pytest.mark.moecheck("int8")
def test_nothing(moe_case):
    moe_case.check(moecheck.fused_moe(fused_experts))
"""


def run_pytest(folder, *arguments):
    groups = [
        {"name": "small", "cases": [case(), case(route="logits")]},
        {"name": "turns", "sequence": True, "cases": [case(seed=1), case(seed=2)]},
    ]
    (folder / "suite.json").write_text(json.dumps({"format": 1, "groups": groups}))
    (folder / "test_mine.py").write_text(TESTS)
    path = os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-m", "pytest", "-p", "moecheck.pytest_plugin", "-v", "-rs", *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )


def test_a_suite_becomes_tests_with_one_report_under_xdist(tmp_path):
    done = run_pytest(tmp_path, "-n", "2", "--moecheck-out", "run", "-k", "test_kernel")
    assert "2 failed, 2 passed, 2 skipped" in done.stdout, done.stdout
    assert "test_kernel[small-" in done.stdout and "routing is given" in done.stdout
    assert "3 passed, 3 failed, 2 unsupported" in done.stdout.split("= moecheck =")[1]
    results = json.loads((tmp_path / "run/results.json").read_text())["results"]
    failed = [result for result in results if result["status"] == "fail"]
    assert {result["backend"] for result in failed} == {"test_mine.py::test_kernel[2]"}
    assert all(Path(result["failure"]["replay"]["file"]).exists() for result in failed)


def test_a_test_that_only_skips_is_not_green(tmp_path):
    done = run_pytest(tmp_path, "-k", "test_nothing")
    assert done.returncode == 1 and "1 skipped" in done.stdout
    assert "test_nothing was asked for, and never checked" in done.stdout
