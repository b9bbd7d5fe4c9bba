"""Holds the C++ worker and the Python worker to the same memory checks and the same timing method."""

import subprocess
import sys
from pathlib import Path

import pytest
from conftest import case, run_moecheck
from fake_device import HARDWARE

from moecheck._program import program

HERE = Path(__file__).parent

FAULTS = {
    "past_output": "wrote past the end of output 'out'",
    "before_output": "wrote before the start of output 'out'",
    "unwritten_output": "never wrote 1 of the 320 elements",
    "past_workspace": "wrote past the end of the workspace",
    "reads_workspace": "never wrote 1 of the 320 elements",
    "past_input": "wrote past the end of input 'x'",
    "changes_input": "changed input 'x'",
    "row_padding": "wrote to the padding after row 0 of input 'x'",
    "past_weight": "wrote past the end of weight 'w2'",
    "changes_weight": "changed weight 'w2'",
}
MEMORY_CHECKS = {
    *("input-guards", "inputs-unchanged", "row-padding", "weights-unchanged"),
    *("output-guards", "output-poison", "workspace-guards", "workspace-poison"),
}
SAMPLE = ["read 5 times the cache", "hold", "event", "replay", "event"]


@pytest.fixture(params=["c++", "python"])
def twin(request, tmp_path):
    if request.param == "python":
        return f"python:{HERE / 'twin.py'}:kernel"
    flags = ["-O1", "-shared", "-fPIC", "-I", HERE.parents[1] / "abi"]
    subprocess.run(["cc", *flags, HERE / "twin.c", "-o", tmp_path / "twin.so", "-lm"], check=True)
    return str(tmp_path / "twin.so")


def test_both_workers_check_memory_and_take_samples_alike(twin, tmp_path):
    trace, table = tmp_path / "trace", tmp_path / "hardware.json"
    table.write_text(HARDWARE)

    def run(command, *options):
        arguments = (*options, case(row_padding=8))
        return run_moecheck(
            tmp_path / command, command, twin, *arguments, environment={"TWIN_TRACE": str(trace)}
        )

    timed = run("bench", "--samples", "5", "--hardware", table)
    assert timed.code == 0, timed.text
    (point,) = timed.results
    assert (point["median_us"], point["graph"], point["cold_cache"], point["clock_mhz"]) == (
        250,
        True,
        True,
        1234,
    )
    steps = trace.read_text().splitlines()
    end = len(steps) - steps[::-1].index("state")
    assert steps[:end][-8 * len(SAMPLE) - 1 :] == [*(3 + 5) * SAMPLE, "state"]  # three of them warm up

    checked = run("check", "--shrink", "0", "--no-properties").by_tactic()
    right = checked.pop("right")
    assert right["status"] == "pass" and set(right["checks"]) >= MEMORY_CHECKS
    assert checked.keys() == FAULTS.keys()
    for tactic, result in checked.items():
        assert result["status"] == "fail" and FAULTS[tactic] in result["message"], result


def test_the_benchmark_runs_one_plugin_in_both_workers():
    script, plugin = HERE.parent / "benchmarks/worker_parity.py", program().parent / "lib/moecheck/cpu.so"
    options = ["--device", "cpu", "--rounds", "1", "--samples", "5", "--tokens", "1"]
    command = [
        sys.executable,
        script,
        "--moecheck",
        program(),
        "--plugin",
        plugin,
        case(scheme="int8"),
        *options,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    (row,) = done.stdout.splitlines()[2:] or [done.stderr]
    native, bridged = map(float, row.split("|")[2:4])
    assert native > 0 and bridged > 0
