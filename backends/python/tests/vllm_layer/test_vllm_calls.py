"""Calls of the real layer, with torch in place of its 16-bit Triton kernels."""

import ctypes

import pytest
import torch
import torch_kernels
from layer_cases import layer
from real_vllm import loaded, moe, triton_moe

import moecheck
from moecheck._reports import noting_implementations, watching_compilation
from moecheck.adapters.vllm_layer import compilers

QUICK = {"no_identify": True, "shrink": 0, "threads": 1}


def test_every_tactic_passes_under_its_classes_name():
    results = moecheck.check(moe, "bf16 intermediate=256 tokens=9", **QUICK)
    assert [(r["tactic"], r["status"], r["implementation"]) for r in results] == [
        ("auto", "pass", "TritonExperts"),
        ("triton", "pass", "TritonExperts"),
        ("batched_triton", "pass", "BatchedTritonExperts"),
    ]
    assert all({"tp-sum", "nan-rows", "allocation-poison"} <= set(r["checks"]) for r in results)


def test_the_options_reach_the_layer():
    lines = [
        "bf16 ep=3 ep_rank=1",
        "bf16 ep=2 ep_rank=1 placement=round_robin",
        "bf16 route=logits bias=small",
        "bf16 route=router router_bias=true shared=gated",
        "bf16 top_k=1 weight_on=input",
        "bf16 shared=fused ids=int64",
        "fp16 routed_scale=2.5 tokens=300",
    ]
    results = moecheck.check(moe, *lines, tactic="triton,batched_triton", no_properties=True, **QUICK)
    assert [r["status"] for r in results] == ["pass"] * 2 * len(lines)


def test_zero_experts_run_in_vllms_router():
    lines = [
        f"bf16 zero_experts=3 {route}"
        for route in ("", "route=logits bias=small", "route=router router_bias=true")
    ]
    results = moecheck.check(moe, *lines, tactic="triton", no_properties=True, **QUICK)
    assert [r["status"] for r in results] == ["pass"] * len(lines)


def test_the_old_name_runs_the_triton_experts():
    (result,) = moecheck.check(
        triton_moe, "bf16 tp=2 tp_rank=0 expert_bias=true", no_properties=True, **QUICK
    )
    assert [result[key] for key in ("backend", "tactic", "implementation")] == [
        "vllm",
        "default",
        "TritonExperts",
    ]


def test_poison_reaches_the_workspaces(monkeypatch):
    def sum_of_stale_rows(by_route, out, ids, expert_map):
        torch_kernels._sum(by_route, out, ids, None)

    # The rows of other ranks' routes are never written.
    monkeypatch.setattr(torch.ops._moe_C, "moe_sum", sum_of_stale_rows)
    with pytest.raises(moecheck.CheckFailed, match="never wrote"):
        moecheck.check(moe, "bf16 ep=2 ep_rank=1", tactic="triton", no_properties=True, **QUICK)


def test_a_write_past_a_workspace_is_caught(monkeypatch):
    def spilling(out, z):
        torch_kernels._silu_and_mul(out, z)
        ctypes.memset(z.data_ptr() + z.nbytes, 0, 2)

    monkeypatch.setattr(torch.ops._C, "silu_and_mul", spilling)
    with pytest.raises(moecheck.CheckFailed, match=r"torch\.empty"):
        moecheck.check(moe, "bf16 hidden=128", tactic="triton", no_properties=True, **QUICK)


def test_a_call_names_its_row_of_a_shipped_table():
    (result,) = moecheck.check(
        moe,
        "bf16 experts=64 hidden=32 intermediate=320 tokens=13",
        tactic="triton",
        no_properties=True,
        **QUICK,
    )
    assert result["config"] == "E=64,N=320,device_name=NVIDIA_H100_80GB_HBM3.json[16]"


def test_humming_gets_only_the_row_in_use(monkeypatch):
    from humming import ops

    from moecheck.adapters.vllm_layer.layer import experts_of

    calls, noted = [], []
    monkeypatch.setattr(ops, "humming_gemm", lambda **arguments: calls.append(arguments["tuning_config"]))
    built = loaded(layer("int4_a16"), "humming")
    experts = experts_of(built.runner)
    with noting_implementations(noted), built._witness.reporting():
        experts.humming_forward("w13", torch.empty(0), None, None, None, valid_shape_m=500, tuning_config="")
    tiles = next(row["block_shape"] for low, high, row in experts.w13_tuning_config if low < 500 <= high)
    assert len(experts.w13_tuning_config) > 1
    assert calls[0].count("block_shape") == 1
    assert str(list(tiles)) in calls[0]
    assert noted[0].config == "w13=" + "x".join(map(str, tiles))


def test_hummings_compiler_stops_the_clock():
    from humming.jit.compiler import Compiler

    compilers.watch_compilers()
    seen = []
    with watching_compilation(seen.append), pytest.raises(NotImplementedError):
        Compiler.compile("", "90a", "")  # the base class has no flags
    assert seen == ["a Humming kernel", None]
