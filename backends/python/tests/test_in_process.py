"""The commands on callables, in the process of the test."""

import bdb
import json
import os

import pytest
import sample_kernels
import torch
from conftest import case
from ordinary_kernels import fused_experts

import moecheck


def statuses(results):
    return [result["status"] for result in results]


def test_a_closure_runs_here_and_sees_a_patch(monkeypatch):
    processes = set()

    def kernel(tensors, params):
        processes.add(os.getpid())
        return sample_kernels.layer(tensors, params)

    assert statuses(moecheck.check(kernel, case(), no_identify=True)) == ["pass"]
    assert processes == {os.getpid()} and torch.is_grad_enabled()
    monkeypatch.setattr(sample_kernels, "layer", lambda tensors, params: tensors["x"].clone())
    with pytest.raises(moecheck.CheckFailed, match=r"replay with moecheck\.check"):
        moecheck.check(kernel, case(), shrink=0)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, bdb.BdbQuit])
def test_leaving_a_debugger_ends_the_check(stop):
    def kernel(tensors, params):
        raise stop

    with pytest.raises(stop):
        moecheck.check(kernel, case())


def test_fuzz_bench_and_identify(tmp_path):
    kernel = moecheck.fused_moe(lambda *arguments: fused_experts(*arguments))
    assert set(statuses(moecheck.fuzz(kernel, cases=3, scheme="bf16", set="tokens=3 route=given"))) == {
        "pass"
    }
    rates = {"name": "test", "bandwidth_gbs": 1000, "peak_tflops": {"bf16": 100}}
    (tmp_path / "hardware.json").write_text(json.dumps({"devices": [rates]}))
    named = moecheck.backend(device_name="test")(sample_kernels.layer)
    (timed,) = moecheck.bench(named, case(), samples=5, hardware=tmp_path / "hardware.json")
    assert timed["median_us"] > timed["floor_us"] > 0
    profile = {
        "name": "exact",
        "round": ["gemm1", "act", "out"],
        "unit": "f32_fma",
        "scaling": "none",
        "combine": "f32",
    }
    (found,) = moecheck.identify(lambda t, p: moecheck.reference(t, p, profile)["out"], case()).values()
    assert "gemm1" in found["round"] and "gemm2" not in found["round"]


def test_an_ordinary_function_is_sent_only_what_it_names():
    kernel = moecheck.fused_moe(
        fused_experts, ["bf16", "fp8_block", "int4_a16"], activations=["silu", "swigluoai"]
    )
    taken = [
        "fp8_block",
        "int4_a16 zero_points=true",
        "bf16 ep=2 ep_rank=1 ids=int64 row_padding=8",
        "bf16 alpha=1.702 beta=1 limit=7",
    ]
    left = [
        "bf16 expert_bias=true",
        "bf16 limit=10",
        "bf16 activation=gelu",
        "bf16 route=logits",
        "int8",
        "bf16 shared=fused",
        "bf16 load=no_expert",
        "bf16 weight_on=gemm1",
        "op=route",
    ]
    assert statuses(moecheck.check(kernel, *taken, no_identify=True)) == ["pass"] * len(taken)
    with pytest.raises(moecheck.CheckFailed, match="no parameter for w1_bias") as caught:
        moecheck.check(kernel, *left)
    assert statuses(caught.value.results) == ["unsupported"] * len(left)
    with pytest.raises(TypeError, match="must name w1_scale"):
        moecheck.fused_moe(lambda x, w1, w2, weights, ids, **rest: x, ["int8"])


def test_a_failure_loads_and_replays(tmp_path):
    def kernel(tensors, params):
        out = sample_kernels.layer(tensors, params)
        out[2:3] = 0
        return out

    with pytest.raises(moecheck.CheckFailed, match="shrunk replay"):
        moecheck.check(kernel, case(), out=tmp_path, shrink=5)
    (file,) = tmp_path.glob("failures/*.safetensors")
    saved = moecheck.load(file)
    assert saved.stage == "out" and saved.wrong.any(1).tolist() == [False, False, True, False, False]
    assert torch.equal(kernel(saved.inputs, saved.params), saved.outputs["out"])
    assert saved.expected["act"].shape == (5, 2, 32)
    with pytest.raises(moecheck.CheckFailed) as caught:
        saved.replay(kernel, shrunk=True, shrink=0)
    assert "tokens=3" in caught.value.results[0]["case"]
    assert statuses(saved.replay(sample_kernels.layer, no_identify=True)) == ["pass"]
    with pytest.raises(ValueError, match="absent"):
        moecheck.load(tmp_path / "absent.safetensors")
