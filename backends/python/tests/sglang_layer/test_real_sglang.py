"""The adapter on the installed SGLang, without a GPU."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ON_CPU = Path(__file__).with_name("sglang_on_cpu.py")

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="SGLang is not installed")


def choices_on(gpu):
    variables = {**os.environ, "PRETENDED_GPU": gpu}
    done = subprocess.run([sys.executable, ON_CPU], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_choices_on_hopper():
    found = choices_on("NVIDIA H100 80GB HBM3")
    runners = found["runners"]
    auto = {name: outcomes["auto"] for name, outcomes in runners.items()}
    assert auto.pop("int4_a8").endswith("has one scale for all tokens, which is int4_fp8_tensor")
    # The same weights get Marlin only as gpt-oss.
    assert auto == {
        **dict.fromkeys(("bf16", "fp8_block", "mxfp4_a16"), "triton"),
        **dict.fromkeys(("gpt-oss", "nvfp4", "nvfp4_a16", "int8_a16", "int8_group_a16"), "marlin"),
        "w4afp8": "W4AFp8MoEMethod",
    }
    assert runners["bf16"]["marlin"] == "refused: fell back to triton"
    assert runners["bf16"]["no_such_runner"] == "refused: SGLang has no runner no_such_runner"
    assert runners["nvfp4"]["triton"].startswith("refused: ")
    assert found["offered"][0] == "auto"
    assert {"triton", "cutlass"} <= set(found["offered"])
    assert not {"marlin", "flashinfer_trtllm", "flashinfer_cutlass", "lora_triton"} & set(found["offered"])
    assert (found["profile"]["x_quant"], found["profile"]["act_quant"]) == ("none", "none")
    assert "E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3.json" in found["tables"]
    assert all("H100" in name for name in found["tables"])


def test_on_blackwell_auto_is_not_triton():
    runners = choices_on("NVIDIA B200")["runners"]
    for scheme in ("bf16", "fp8_block"):
        assert runners[scheme]["auto"] in ("flashinfer_trtllm", "refused: flashinfer_trtllm needs flashinfer")


def outcomes(moecheck_cli, tactic, cases):
    options = ("--tactic", tactic, "--no-identify", "--no-properties", "--shrink", "0")
    environment = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    run = moecheck_cli("check", f"python:{ON_CPU}:moe", *cases, *options, environment=environment)
    return [(each["status"], each.get("implementation")) for each in run.results]


def test_w4afp8_reaches_its_kernel(moecheck_cli):
    cases = [f"int4_fp8_tensor scales=static data={data}" for data in ("lattice", "dense")]
    lattice, dense = outcomes(moecheck_cli, "auto", cases)
    assert lattice == ("pass", "W4AFp8MoEMethod")
    assert dense[0] == "unsupported"  # bf16 does not hold its scales


def test_weights_and_routes_reach_the_runner(moecheck_cli):
    cases = [
        "bf16 expert_bias=true",
        "bf16 ep=2 ep_rank=1 shared=fused routed_scale=2",
        "bf16 ep=3 ep_rank=2 placement=round_robin load=no_expert",
        "bf16 experts=32 top_k=4 routing=deepseek-v3",
        "bf16 experts=32 top_k=4 routing=deepseek-v3 shared=fused",
        "mxfp4_a16 hidden=128 intermediate=96",
        "int8_group_a16 group_size=32 data=lattice",
        "bf16 zero_experts=3 load=no_expert",
        "bf16 zero_experts=3 ep=2 ep_rank=0 routing=softmax bias=small",
    ]
    assert outcomes(moecheck_cli, "triton", cases) == [("pass", "triton")] * len(cases)
