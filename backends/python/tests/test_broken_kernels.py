import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from broken_kernels import AWKWARD
from conftest import case, run_moecheck

from moecheck._program import program

BROKEN = Path(__file__).with_name("broken_kernels.py")


def test_each_abuse_of_the_process_is_one_result(moecheck_cli):
    run = moecheck_cli("check", f"python:{BROKEN}:abusive", "--shrink", "0", case())
    assert run.code == 1, run.text
    assert [result["status"] for result in run.results] == [*5 * ["crash"], "pass"]
    causes = ["exited with code 0", "flooded its output", "out of memory", "MemoryError", "corrupted"]
    for result, cause in zip(run.results, causes, strict=False):
        assert cause in result["message"]


@pytest.mark.parametrize("tactic", ["returns", "raises"])
def test_a_pending_error_is_not_blamed_on_the_next_case(moecheck_cli, tactic):
    backend = f"python:{BROKEN.with_name('refused_launch.py')}:kernel"
    options = ("--tactic", tactic, "--shrink", "0", "--no-properties")
    run = moecheck_cli("check", backend, *options, case(tokens=0), case())
    assert [result["status"] for result in run.results] == ["crash", "pass"], run.text


def test_awkward_text_stays_text_in_junit_and_in_the_replay_command(tmp_path):
    folder = shutil.copytree(BROKEN.parent, tmp_path / AWKWARD)
    backend = f"python:{folder / BROKEN.name}:awkward"
    run = run_moecheck(folder / "out", "check", backend, "--shrink", "0", case())
    replay = run.by_tactic()[AWKWARD]["diagnosis"]["replay"]
    assert replay in run.text

    suite = ElementTree.parse(folder / "out/junit.xml").find("testsuite")
    assert suite.get("name").startswith(AWKWARD)
    assert AWKWARD in suite.find("testcase/error").get("message")
    assert replay in suite.find("testcase/error").text

    path = f"{Path(program()).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "MOECHECK_PYTHON": sys.executable, "PATH": path}
    again = subprocess.run(
        ["sh", "-c", replay], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert again.returncode == 1 and f"ValueError: {AWKWARD}" in again.stdout
    assert not (tmp_path / "ran").exists()


def ends_soon(process):
    for _ in range(3000):
        try:
            if Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


@pytest.fixture
def hung():
    """The process ids of a harness, its supervisor, its hanging worker and the worker's daemon."""
    command = [program(), "check", "--echo", "--backend", f"python:{BROKEN}:hangs_with_a_daemon", case()]
    environment = {**os.environ, "MOECHECK_PYTHON": sys.executable}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as harness:
        printed = next(line for line in harness.stderr if line.startswith("pids "))
        yield harness.pid, *map(int, printed.split()[1:])
        harness.kill()


def test_a_killed_harness_leaves_nothing(hung):
    harness, supervisor, worker, daemon = hung
    shared = Path(f"/proc/{worker}/maps").read_text()
    assert "/memfd:moecheck" in shared and "/dev/shm/moecheck" not in shared
    os.kill(harness, signal.SIGKILL)
    assert ends_soon(worker) and ends_soon(daemon) and ends_soon(supervisor)


def test_a_worker_ends_with_its_supervisor(hung):
    harness, supervisor, worker, daemon = hung
    os.kill(harness, signal.SIGSTOP)
    os.kill(daemon, signal.SIGKILL)
    os.kill(supervisor, signal.SIGKILL)
    assert ends_soon(worker)
