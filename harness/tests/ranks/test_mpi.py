import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import PATIENCE, PROGRAM, ROOT, SMALL, finish, moecheck, start

CPU = ("--ranks", "4", "--backend", "cpu")
FAULTY = ("--ranks", "4", "--backend", ROOT / "build/tests/plugins/faulty_ranks.so", "--shrink", "0")
ALL_PASS = ["pass"] * 4


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def descendants(pid):
    """By process id, the words of each one's command."""
    table = subprocess.check_output(["ps", "-ww", "-eo", "pid=,ppid=,args="], text=True)
    rows = [row.split() for row in table.splitlines()]
    found = {pid: []}
    while more := {int(row[0]): row[2:] for row in rows if int(row[1]) in found and int(row[0]) not in found}:
        found |= more
    del found[pid]
    return found


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip() not in ("", "Z")


def start_hanging(*arguments, **options):
    process = start("check", *FAULTY, SMALL, *arguments, **options)
    wait_until(lambda: Path("hanging").exists() or process.poll() is not None)
    return process


def test_cpu_passes_the_ranks_suite():
    run = moecheck("check", *CPU)
    assert (run.code, run.about["suite"]) == (0, "ranks")
    assert set(run.column("status")) == {"pass"}
    assert any("dispatch=fp8" in line and "redundant=4" in line for line in run.column("case"))
    orders = [result.get("order", 0) for result in run.results]
    assert orders == [index // 4 for index in range(len(run.results))]
    assert all(f" ranks=4 rank={index % 4} " in line for index, line in enumerate(run.column("case")))


@pytest.mark.parametrize(("spread", "rows"), [("gap", [2, 0, 6, 8]), ("last", [0, 0, 0, 16])])
def test_each_rank_is_judged_on_its_own_rows(spread, rows):
    run = moecheck("check", *CPU, f"{SMALL} spread={spread} load=one_rank")
    assert (run.column("status"), run.column("rows_checked")) == (ALL_PASS, rows)


def test_the_line_of_a_result_runs_its_case():
    first = moecheck("check", "--ranks", "3", "--backend", "cpu", SMALL)
    again = moecheck("check", "--backend", "cpu", first.results[1]["case"])
    assert len(set(first.column("output_hash"))) == 3
    assert again.column("output_hash") == first.column("output_hash")


def test_a_lost_rank_is_named_and_the_run_goes_on():
    run = moecheck("check", *FAULTY, SMALL, "--tactic", "killed,errs,none")
    assert run.code == 1
    for tactic, cause in (("killed", "SIGKILL"), ("errs", "out of luck")):
        assert run.column("status", tactic) == ["skipped", "skipped", "crash", "skipped"]
        assert cause in run.column("message", tactic)[2]
        assert run.column("message", tactic)[0] == "the call failed on rank 2"
    assert run.column("status", "none") == ALL_PASS


def test_hangs_end_at_the_timeout():
    run = moecheck(
        "check", *FAULTY, f"{SMALL} spread=gap", "--tactic", "hangs,suspended,idles", "--timeout", "1"
    )
    assert run.code == 1
    assert run.column("status", "hangs") == ["timeout"] * 4
    assert run.column("status", "suspended") == ["skipped", "skipped", "timeout", "skipped"]
    assert run.column("status", "idles") == ["timeout", "skipped", "timeout", "timeout"]
    assert "rank 1 had no tokens" in run.column("message", "idles")[0]


def test_killing_an_mpi_task_is_a_failure():
    process = start_hanging("--tactic", "hangs,none")
    tasks = [pid for pid, words in descendants(process.pid).items() if words[1:2] == ["--serve-rank"]]
    assert len(tasks) == 4
    os.kill(tasks[1], signal.SIGKILL)
    run = finish(process)
    assert run.code == 1
    assert "crash" in run.column("status", "hangs")
    assert not {"pass", "timeout"} & set(run.column("status", "hangs"))
    assert run.column("status", "none") == ALL_PASS


def test_wrong_rows_fail_their_rank_and_replay():
    run = moecheck("check", *FAULTY, f"{SMALL} data=lattice", "--tactic", "wrong,unwritten")
    assert run.code == 1
    assert run.column("status", "wrong") == ["pass", "pass", "fail", "pass"]
    assert run.column("status", "unwritten") == ["skipped", "skipped", "fail", "skipped"]
    Path("out/failures").rename("failures")
    replay = shlex.split(run.results[2]["diagnosis"]["replay"].replace("out/failures", "failures"))
    assert moecheck(*replay[1:]).column("status") == ["pass", "pass", "fail", "pass"]


def test_the_time_is_the_slowest_ranks():
    run = moecheck(
        "bench", *FAULTY, SMALL, "--set", "top_k=8 spread=last", "--tactic", "slow", "--samples", "5"
    )
    assert run.column("status") == ALL_PASS
    # Rank 2 sleeps so long after the last exchange, which no other rank's clock sees.
    assert min(run.results[0]["samples_us"]) >= 50_000
    assert len(set(run.column("median_us"))) == 1
    # All 16 tokens go from the last rank to the three others, at 64 times two bytes.
    assert run.column("link_bytes") == [16 * 3 * 128] * 4
    link = run.about["devices"][0]["link"]["value"]
    assert run.results[0]["floor_us"] >= 0.999 * 1e6 * 16 * 3 * 128 / link


def test_it_listens_on_loopback_and_leaves_nothing_when_killed():
    temporary = Path("tmp").absolute()
    temporary.mkdir()
    process = start_hanging("--tactic", "hangs", environment={"TMPDIR": str(temporary)})
    started = descendants(process.pid)
    sockets = subprocess.check_output(["ss", "--no-header", "--listening", "--tcp", "--numeric"], text=True)
    process.kill()
    finish(process)
    assert sockets
    assert all(line.split()[3].startswith(("127.", "[::1]")) for line in sockets.splitlines())
    wait_until(lambda: not any(map(is_alive, started)) and not any(temporary.iterdir()))


def test_a_host_without_mpi_is_told_so():
    for path in (PROGRAM, ROOT / "build/lib/moecheck/moecheck-worker", ROOT / "build/lib/moecheck/cpu.so"):
        assert "libmpi" not in subprocess.check_output(["ldd", path], text=True)
    run = moecheck("check", *CPU, SMALL, environment={"PATH": ""})
    assert run.code == 3
    assert "needs Open MPI's mpirun" in run.text


def test_a_backend_must_be_collective():
    run = moecheck("check", "--ranks", "2", "--backend", ROOT / "build/tests/plugins/flawed.so", SMALL)
    assert run.code == 3
    assert "does not declare itself collective" in run.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--ranks", "0"], "--ranks"),
        (["--ranks", "9", SMALL], "for 8 experts"),
        (["--ranks", "2", "--ep", "2", SMALL], "whole layer"),
        ([f"{SMALL} ranks=2", SMALL], "one number of ranks"),
    ],
)
def test_bad_input_is_refused(arguments, cause):
    run = moecheck("check", "--backend", "cpu", *arguments)
    assert run.code == 2
    assert cause in run.text


def test_a_rank_without_tokens_says_nothing_of_the_quantizer():
    run = moecheck("check", *CPU, "--profile", "open", "fp8_block spread=gap tokens=41")
    assert (run.code, run.column("status")) == (0, ALL_PASS)
    assert 0 in run.column("rows_checked")


def test_a_race_past_256_tokens_on_a_rank_is_called_intermittent(tmp_path):
    run = moecheck("check", *FAULTY, "--tactic", "races", "--suite", "ranks", "--scheme", "mxfp8")
    (group,) = run.about["groups"]
    assert group["culprit"] == "intermittent", run.text
    assert 0.05 < group["recurrence"]["wrong"] / group["recurrence"]["calls"] < 0.2


def test_fuzz_runs_on_ranks(tmp_path):
    run = moecheck("fuzz", *CPU, "--cases", "12")
    assert run.code == 0, run.text
    assert len(run.results) == 4 * 12 and all(" ranks=4 " in result["case"] for result in run.results)
