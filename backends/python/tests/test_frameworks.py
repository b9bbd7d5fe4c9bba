"""What a framework's adapter needs of the harness: tactics by case, names, loaders, compiling and tables."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest
import torch
from conftest import case

import moecheck
from moecheck._program import program
from moecheck.tensors import dequantized

KERNELS = Path(__file__).with_name("library_kernels.py")


def offered(tensors, params):
    return ["wide", "absent"] if len(tensors["x"]) > 4 else ["narrow", "wide"]


@moecheck.backend(
    name="library",
    tactics=offered,
    prepare=lambda weights, params: {**weights, "for": params["tactic"]},
    device_name="test",
    stages=[],
)
def library(tensors, params):
    assert tensors.pop("for") == params["tactic"]
    tactic = params["tactic"]
    moecheck.ran("Narrow" if tactic == "narrow" else "Wide", fell_back=tactic == "absent")
    out = moecheck.reference(tensors, params)["out"]
    return out * 2 if tactic == "narrow" and params.get("limit") == 7 else out


def test_tactics_depend_on_the_case_and_a_fallback_is_no_pass():
    results = moecheck.check(library, case(), tokens=[2, 9], no_identify=True)
    assert [(r["tactic"], r["status"], r["implementation"]) for r in results] == [
        ("narrow", "pass", "Narrow"),
        ("wide", "pass", "Wide"),
        ("wide", "pass", "Wide"),
        ("absent", "unsupported", "Wide"),
    ]
    with pytest.raises(moecheck.CheckFailed, match="fell back to Wide"):
        moecheck.check(library, case(), tactic="absent")
    assert {
        result["tactic"]
        for result in moecheck.fuzz(library, cases=8, scheme="bf16", set=case(tokens=2, ep=1, tp=1))
    } == {"narrow", "wide"}


def test_the_matrix_tells_which_kernel_is_wrong_in_what_and_which_is_fastest(tmp_path):
    rates = {"name": "test", "bandwidth_gbs": 1000, "peak_tflops": {"bf16": 100}}
    (tmp_path / "hardware.json").write_text(json.dumps({"devices": [rates]}))
    with pytest.raises(moecheck.CheckFailed):
        moecheck.check(
            library, case(tokens=2, limit=7), out=tmp_path / "runs/check", shrink=0, no_identify=True
        )
    moecheck.bench(
        library,
        case(tokens=2),
        tactic="all",
        samples=5,
        hardware=tmp_path / "hardware.json",
        out=tmp_path / "runs/bench",
    )
    printed = subprocess.check_output(
        [program(), "report", "--matrix", tmp_path / "runs"], text=True, cwd=tmp_path
    )
    rows = [re.split(" {2,}", line.strip()) for line in printed.splitlines()]
    header, narrow, wide = (
        next(row for row in rows if row[1:2] == [name])
        for name in ("kernel", "library/narrow", "library/wide")
    )
    assert header[-2:] == ["plain", "clamp"]
    assert (narrow[2:4], narrow[-2:]) == (["Narrow", "FAIL 1/2"], ["1", "FAIL 1/1"])
    assert (wide[2:4], wide[-2:]) == (["Wide", "2"], ["1", "1"])
    choices = {row[0]: row[3] for row in rows if row[0].startswith("library/")}
    assert choices["library/narrow"].endswith("; FAILS with clamp")
    assert "FAILS" not in choices["library/wide"]
    assert not (tmp_path / "moecheck-report").exists()

    # Under this clamp the faulty kernel passes, and is timed.
    clamped = case(tokens=2, limit=10000)
    options = {"samples": 5, "hardware": tmp_path / "hardware.json", "out": tmp_path / "runs/clamped"}
    moecheck.bench(library, clamped, tactic="all", **options)
    printed = subprocess.check_output([program(), "report", "--matrix", tmp_path / "runs"], text=True)
    assert re.search(
        r"library/wide .* fastest .*limit=10000.*\n *library/narrow .* FAILS other cases", printed
    )


def with_power_of_two_scales(weights, params):
    """What vLLM's loader does for DeepGEMM, in torch."""
    loaded = dict(weights)
    for name in ("w13", "w2"):
        blocks = dequantized(weights, params, name).unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
        scale = torch.exp2(
            torch.ceil(torch.log2(blocks.abs().amax((2, 4), keepdim=True).clamp(min=1e-4) / 448))
        )
        loaded[name] = (blocks / scale).to(torch.float8_e4m3fn).view(torch.uint8).reshape(weights[name].shape)
        loaded[f"{name}_scale"] = scale[:, :, 0, :, 0]
    return loaded


@pytest.mark.parametrize(
    ("steps", "prepare", "adds_error"),
    [
        ({"w_quant": "deepgemm_ue8m0"}, with_power_of_two_scales, True),
        ({"x_quant": "none", "act_quant": "none"}, None, False),
    ],
)
def test_a_loaders_step_passes_only_once_it_is_named(steps, prepare, adds_error):
    computed = {"name": "exact", **{key: value for key, value in steps.items() if key != "w_quant"}}

    def kernel(tensors, params):
        return moecheck.reference(tensors, params, computed)["out"]

    options = {"no_identify": True, "no_properties": True, "shrink": 0}
    cases = ["fp8_block", "fp8_block data=probe_w13_scales", "fp8_block data=probe_x"]
    declared = moecheck.backend(prepare=prepare, stages=[], profile=steps)(kernel)
    dense, *_ = moecheck.check(declared, *cases, **options)
    assert dense["declared"]
    assert (dense["loader"]["error"] > 1.2 * dense["loader"]["error_without"]) == adds_error
    (exact,) = moecheck.check(
        declared,
        cases[0],
        profile={
            "name": "exact",
            "unit": "exact",
            "round": ["out"],
            "combine": "exact",
            "epilogue": [],
            "act_math": "correct",
            "x_quant": "default",
            "act_quant": "default",
            **steps,
        },
        **options,
    )
    assert exact["verdict"] == "bit-exact"
    # Activations that stay wide lie at the edge of the bound, which shows them on 24 of 40 seeds.
    for line in ([f"fp8_block seed={seed}" for seed in range(4)], cases[1:]):
        with pytest.raises(moecheck.CheckFailed, match="code 1"):
            moecheck.check(moecheck.backend(prepare=prepare, stages=[])(kernel), *line, **options)


def test_rounded_scales_are_named_with_their_error():
    def kernel(tensors, params):
        return moecheck.reference(
            tensors, params, {"name": "exact", "unit": "exact", "scale_dtype": "layer"}
        )["out"]

    declared = moecheck.backend(stages=[], profile={"scale_dtype": "layer"})(kernel)
    (result,) = moecheck.check(declared, "fp8_block", no_properties=True)
    assert result["declared"] == ["scales rounded to 16 bits"]
    assert result["loader"]["error"] != result["loader"]["error_without"]


def test_compilation_has_a_limit_of_its_own():
    def kernel(tensors, params):
        with moecheck.compiling("the kernel"):
            time.sleep(0.4)

    with pytest.raises(moecheck.CheckFailed, match="--compile-timeout"):
        moecheck.check(kernel, case(), compile_timeout=0.05, shrink=0)
    # It takes longer than a first call may, which is five times the timeout.
    (result,) = moecheck.check(f"python:{KERNELS}:compiles", case(), timeout=0.5, no_properties=True)
    assert result["status"] == "pass"


def test_a_table_is_certified_only_if_each_row_really_ran(moecheck_cli):
    run = moecheck_cli("certify", f"python:{KERNELS}:tuned")
    assert run.code == 1
    assert re.search(r"E=4,block=\[1,1\].json +2 +all", run.text) and re.search(r"E=8.json +2 +1", run.text)
    assert "1 row of E=8.json did not pass" in run.text
