"""What a kernel allocates in a checked call has guards and poison."""

import pytest
import torch
from allocating_kernels import WAYS, write
from conftest import KERNELS, case, run_moecheck

from moecheck._worker import allocations
from moecheck._worker.allocations import Allocations

BACKEND = f"python:{KERNELS.with_name('allocating_kernels.py')}:kernel"
POISON = 0xFF


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    options = ("--shrink", "0", "--no-properties", case())
    return run_moecheck(tmp_path_factory.mktemp("run") / "out", "check", BACKEND, *options).by_tactic()


@pytest.mark.parametrize("tactic", ["grows", "grows_in_op", "by_storage"])
def test_guards_do_not_disturb_a_correct_kernel(checked, tactic):
    assert checked[tactic]["status"] == "pass", checked[tactic]
    assert {"allocation-guards", "allocation-poison"} <= set(checked[tactic]["checks"])


@pytest.mark.parametrize("tactic", ["overruns", "overruns_zeros", "overruns_in_op", "underruns"])
def test_a_write_outside_an_allocation_fails(checked, tactic):
    assert checked[tactic]["status"] == "fail" and "guard" in checked[tactic]["message"], checked[tactic]


def test_an_unwritten_allocation_in_a_custom_op_is_poisoned(checked):
    assert checked["reads_in_op"]["status"] == "fail"


def test_bench_does_not_time_past_an_overrun(moecheck_cli):
    run = moecheck_cli("bench", BACKEND, "--tactic", "underruns", "--samples", "5", case())
    assert run.code == 1 and "guard" in run.results[0]["message"], run.text


def damage_of(watch, work):
    watch.begin()
    with watch.guarding(POISON):
        work()
    return watch.damage()


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_damage_is_located():
    out = torch.ones(5, 64, dtype=torch.bfloat16)
    assert damage_of(Allocations(), lambda: WAYS["overruns_in_op"](out)) == {
        "damaged_allocation": "torch.empty_like of bfloat16 [5, 64]",
        "damaged_offset": 640,
        "damaged_bytes": 640,
    }
    assert damage_of(Allocations(), lambda: WAYS["underruns"](out))["damaged_offset"] == -4
    for tactic in ("grows", "grows_in_op", "by_storage"):
        assert damage_of(Allocations(), lambda: WAYS[tactic](out)) == {}  # noqa: B023


@pytest.mark.parametrize("inference", [False, True])
def test_a_workspace_is_watched_in_later_calls_and_blamed_once(inference):
    watch, kept = Allocations(), []
    with torch.inference_mode(inference):
        assert damage_of(watch, lambda: kept.append(torch.empty(4))) == {}
    assert kept[0].isnan().all()
    assert damage_of(watch, lambda: write(kept[0], 20, 1))["damaged_offset"] == 20
    assert damage_of(watch, lambda: None) == {}
    kept.clear()
    assert watch.in_use() == []


def test_a_call_that_raised_is_not_blamed_on_the_next():
    watch, kept = Allocations(), []
    damage_of(watch, lambda: kept.append(torch.empty(4)))
    with pytest.raises(ZeroDivisionError):
        damage_of(watch, lambda: (write(kept[0], 16, 1), 1 / 0))
    assert damage_of(watch, lambda: None) == {}


def test_dropped_memory_is_read_and_released_during_the_call(monkeypatch):
    monkeypatch.setattr(allocations, "_MOST_KEPT_BYTES", 1 << 20)
    watch, counts = Allocations(), []

    def work():
        write(torch.empty(4), 16, 1)
        for _ in range(50):
            torch.empty(4)
            counts.append(len(watch._watched))

    assert damage_of(watch, work)["damaged_offset"] == 16
    assert max(counts) < 10


def test_compiled_code_is_still_compiled_and_its_custom_ops_are_guarded(monkeypatch):
    monkeypatch.delattr(torch, "hpu")  # the fake one lacks what torch.compile asks of a device
    graphs = []
    compiled = torch.compile(
        lambda out: torch.ops.allocating.store_tile(out + 1),
        backend=lambda graph, _: graphs.append(graph) or graph.forward,
    )
    assert damage_of(Allocations(), lambda: compiled(torch.ones(5, 64)))["damaged_offset"] == 1280
    assert len(graphs) == 1


def test_a_graph_that_writes_to_a_workspace_which_was_since_replaced_fails(moecheck_cli):
    run = moecheck_cli("check", "growing_workspace", "--shrink", "0", case())
    assert run.column("status") == ["fail"] and "freed" in run.results[0]["message"], run.text
