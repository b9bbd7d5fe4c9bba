import sys
from pathlib import Path

import pytest
from conftest import ROOT, SMALL, moecheck

EXAMPLES = ROOT / "backends/python"
KERNEL = ("--backend", f"python:{Path(__file__).with_name('collective_kernels.py')}:moe", "--shrink", "0")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--no-python"]
LAUNCHERS = {
    "torchrun": [*TORCHRUN, "--nproc-per-node", "2"],
    "srun": ["srun", "--ntasks", "2"],
    "mpirun": [
        "mpirun.openmpi",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "plm",
        "isolated",
        "-n",
        "2",
    ],
}


def check_kernel(*arguments, launcher=(), **variables):
    environment = {"PYTHONPATH": str(EXAMPLES), "OMPI_MCA_oob_tcp_if_include": "lo", **variables}
    return moecheck("check", "--ranks", "2", *KERNEL, *arguments, launcher=launcher, environment=environment)


def test_the_example_passes_the_default_suite():
    run = moecheck("check", "--ranks", "4", "--backend", f"python:{EXAMPLES}/example_ranks.py:moe")
    assert run.code == 0
    assert set(run.column("status")) == {"pass", "unsupported"}


def test_the_example_passes_and_is_timed():
    lines = [f"{SMALL} spread=gap load=one_rank", f"{SMALL} placement=round_robin data=lattice"]
    lines.append(f"{SMALL} load=no_expert")
    example = f"python:{EXAMPLES}/example_ranks.py:moe"
    run = moecheck("bench", "--ranks", "4", "--backend", example, *lines, "--samples", "5")
    assert run.column("status") == ["pass"] * 12
    assert all(run.column("median_us"))
    assert "all-to-all" in run.about["devices"][0]["link"]["source"]


def test_dispatch_faults_are_described_without_mpi():
    run = check_kernel(f"{SMALL} data=lattice", "--tactic", "loses,misdelivers", PATH="")
    assert run.column("status") == ["pass", "fail", "fail", "fail"]
    patterns = [diagnosis["pattern"] for diagnosis in run.column("diagnosis")[1:]]
    assert "lacks its route" in patterns[0]
    assert "rank 0" in patterns[0]
    assert "token 0 holds the result of token 0 of rank 1" in patterns[1]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_tasks_are_the_ranks(launcher):
    run = check_kernel(SMALL, "--tactic", "killed,none", launcher=LAUNCHERS[launcher])
    assert run.code == 1
    assert run.column("status") == ["skipped", "crash", "pass", "pass"]
    assert run.text.count("Report: ") == 1


@pytest.mark.parametrize("tasks", ["1", "4"])
def test_cpu_runs_under_srun(tasks):
    run = moecheck("check", "--ranks", "4", "--backend", "cpu", SMALL, launcher=["srun", "--ntasks", tasks])
    assert (run.code, run.column("status")) == (0, ["pass"] * 4)


def test_the_tasks_must_match_the_ranks():
    run = moecheck("check", "--ranks", "4", "--backend", "cpu", SMALL, launcher=LAUNCHERS["srun"])
    assert run.code == 2
    assert "srun started 2 tasks, and --ranks is 4" in run.text
