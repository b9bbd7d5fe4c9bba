import shutil
import sys
from pathlib import Path

import pytest
from conftest import KERNELS, case, run_moecheck
from fake_device import HARDWARE, MILLISECONDS_PER_CALL

EXAMPLE = Path(__file__).parents[1] / "example.py"


def test_a_plain_function_needs_no_import(moecheck_cli, tmp_path):
    copy = shutil.copy(EXAMPLE, tmp_path / "my kernél.py")
    run = moecheck_cli("check", f"python:{copy}:moe", case(), case(tokens=0), "scheme=mxfp4")
    assert run.code == 3, run.text  # mxfp4 was named, and never checked
    assert [result["status"] for result in run.results] == ["pass", "pass", "unsupported"]
    assert "allocation-poison" in run.results[0]["checks"]
    assert "output-guards" not in run.results[0]["checks"]


def test_poisoning_does_not_disturb_torch_compile(moecheck_cli, tmp_path):
    """The example's loop is left uncompiled, so each of its operations passes through the poisoning mode."""
    compiled = tmp_path / "compiled.py"
    compiled.write_text(EXAMPLE.read_text() + 'moe = torch.compile(moe, backend="eager")\n')
    run = moecheck_cli("check", f"python:{compiled}:moe", "--shrink", "0", case(experts=2, tokens=1))
    assert run.column("status") == ["pass"], run.text
    assert "allocation-poison" in run.results[0]["checks"]


@pytest.fixture(scope="module")
def returned(tmp_path_factory):
    return run_moecheck(tmp_path_factory.mktemp("run") / "out", "check", "returning", case()).by_tactic()


@pytest.mark.parametrize(
    ("tactic", "status", "message"),
    [
        ("tensor", "pass", ""),
        ("dict", "pass", ""),
        ("dlpack", "pass", ""),
        ("strided", "pass", ""),
        ("float32", "fail", "'out' is torch.float32 [5, 64], and must be torch.bfloat16 [5, 64]"),
        ("shape", "fail", "[4, 64], and must be"),
        ("tuple", "fail", "'out' is a tuple"),
        ("nothing", "fail", "no output 'out'"),
        ("raises", "crash", "KeyError: 'missing'\nTraceback"),
        ("refuses", "unsupported", "not on Tuesdays"),
        ("skips_row", "fail", "never wrote 64 of the 320 elements"),
        ("changes_x", "fail", "changed input 'x'"),
        ("overruns_weight", "fail", "wrote past the end of weight 'w2'"),
        ("segfault", "crash", "SIGSEGV"),
    ],
)
def test_each_way_to_return_or_not(returned, tactic, status, message):
    assert returned[tactic]["status"] == status, returned[tactic]
    assert message in returned[tactic].get("message", "")


def test_tracebacks_start_in_the_users_code(returned):
    assert f'Traceback (most recent call last):\n  File "{KERNELS}"' in returned["raises"]["message"]
    assert "sample_kernels.py" in returned["segfault"]["message"]


def test_a_hang_is_a_timeout_but_a_slow_import_is_not(moecheck_cli):
    run = moecheck_cli("check", "hanging", "--timeout", "0.2", case())
    assert (run.code, run.results[0]["status"]) == (1, "timeout")


def test_declarations(moecheck_cli):
    run = moecheck_cli("check", "declared", case(), case(tokens=101), case(hidden=48))
    right, overrun, workspace = run.results[:3]
    assert (right["status"], right["profile"]) == ("pass", "acme-sums"), run.text
    assert {"output-guards", "output-poison", "workspace-guards"} <= set(right["checks"])
    assert "weights-unchanged" not in right["checks"]
    assert "wrote past the end of output 'out'" in overrun["message"]
    assert "wrote past the end of the workspace" in workspace["message"]
    assert {r["message"] for r in run.results[3:]} == {
        "at most 100 tokens",
        "hidden must be a multiple of 32",
    }
    assert run.about["backends"][0]["version"].startswith("json 2")


def test_a_device_is_timed_with_events_and_graphs(moecheck_cli, tmp_path):
    table = tmp_path / "hardware.json"
    table.write_text(HARDWARE)
    run = moecheck_cli("bench", "on_device", "--tactic", "all", "--hardware", str(table), case())
    assert run.code == 0, run.text
    results = run.by_tactic()
    assert {result["median_us"] for result in results.values()} == {1000 * MILLISECONDS_PER_CALL}
    assert results["capturable"].get("graph")
    assert results["capturable"]["floor_us"] == pytest.approx(results["capturable"]["bytes"] / 1e3, abs=1e-3)
    assert results["capturable"]["stages"] == [{"stage": "layer", "median_us": 1000 * MILLISECONDS_PER_CALL}]
    assert results["capturable"]["clock_mhz"] == 1234
    assert not results["reads_on_host"].get("graph")
    assert (run.about["devices"][0]["name"], run.about["devices"][0].get("arch", "")) == ("Acme X1", "")


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("needs_library", "cannot import no_such_library"),
        ("needs_device", "finds no xpu device"),
        ("python:json:parse", "json has no 'parse'; it defines: dump"),
        ("python:no_such_module:f", f"The interpreter is {sys.executable}"),
    ],
)
def test_says_why_it_cannot_start(moecheck_cli, backend, message):
    run = moecheck_cli("check", backend, case())
    assert run.code == 3
    assert message in run.text


def test_says_when_torch_is_missing(moecheck_cli, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not here')")
    run = moecheck_cli("check", "python:json:dumps", case(), environment={"PYTHONPATH": str(tmp_path)})
    assert run.code == 3
    assert "cannot import torch (not here); MOECHECK_PYTHON" in run.text
