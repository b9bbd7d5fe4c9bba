"""The ops of the expert-parallel data path, on the real vLLM's batched classes and wrappers."""

from dataclasses import replace

import pytest
import torch
from layer_cases import grouped, layer
from real_vllm import DECLARED, loaded, moe

import moecheck
from moecheck.adapters import _vllm_arithmetic
from moecheck.adapters.vllm_layer.layer import experts_of


def arguments_of_apply(case, tactic):
    seen, built = {}, loaded(case, tactic)
    experts = experts_of(built.runner)
    experts.apply = lambda **arguments: seen.update(arguments)
    moe({**case[0], "layer": built}, {**case[1], "tactic": tactic})
    return experts, seen


def test_codes_scales_and_counts_reach_the_class_as_they_are_given():
    case, _ = grouped(layer("fp8_block"), "masked", "columns")
    _, seen = arguments_of_apply(case, "batched_triton")
    given = {"x_q": seen["hidden_states"], "x_q_scale": seen["a1q_scale"]}
    given["counts"] = seen["expert_tokens_meta"].expert_num_tokens
    assert all(tensor.data_ptr() == case[0][name].data_ptr() for name, tensor in given.items())
    experts, groups, rows = case[0]["x_q_scale"].shape
    assert seen["a1q_scale"].shape == (experts, rows, groups)
    assert seen["a1q_scale"].stride() == (rows * groups, 1, rows)


def test_deepgemms_class_gets_whole_tiles_and_the_hint():
    (tensors, params), _ = grouped(layer("fp8_block"), "masked", "columns")
    experts, seen = arguments_of_apply((tensors, params | {"expected_rows": 3}), "batched_deep_gemm")
    rows = tensors["x_q"].shape[1]
    assert seen["hidden_states"].shape[1] == seen["output"].shape[1] == 128
    assert torch.equal(seen["hidden_states"].view(torch.uint8)[:, :rows], tensors["x_q"])
    torch.testing.assert_close(seen["a1q_scale"][:, :rows].mT, tensors["x_q_scale"], equal_nan=True)
    assert experts.estimate_expected_m(global_num_experts=8, max_tokens_per_expert=128, topk=1) == 3


def test_masked_rows_get_the_batched_tactics():
    case, _ = grouped(layer("fp8_block"), "masked")
    assert DECLARED.tactics(*case) == ["batched_triton", "batched_deep_gemm", "batched_humming"]


@pytest.mark.parametrize(
    ("rows", "options", "tactic", "reason"),
    [
        ("contiguous", {}, "auto", "take masked rows"),
        ("masked", {}, "triton", "only the batched classes"),
        ("masked", {}, "batched_humming", "takes 16-bit rows"),
        ("masked", {"scale_layout": "packed"}, "batched_deep_gemm", "scale_layout=packed"),
    ],
)
def test_rows_that_a_class_does_not_take_are_refused(rows, options, tactic, reason):
    (tensors, params), _ = grouped(layer("fp8_block"), rows, "columns")
    with pytest.raises(NotImplementedError, match=reason):
        DECLARED.accept(tensors, params | options | {"tactic": tactic})


def test_the_declared_profiles_are_complete_and_legal_on_hopper(monkeypatch):
    def by_profile(tensors, params):
        return moecheck.reference(tensors, params, DECLARED.profile(tensors, params))

    monkeypatch.setattr(_vllm_arithmetic, "is_known_triton", lambda: True)
    kernel = replace(DECLARED, prepare=None, arch="sm_90", stages=[])(by_profile)
    lines = {
        "batched_triton": "bf16 rows=masked",
        "batched_deep_gemm": "fp8_block rows=masked",
        "batched_cutlass": "fp8_channel rows=masked",
        "cutlass": "int4_a8 intermediate=256",
        "silu_masked": "op=activation_quantize fp8_block rows=masked scale_layout=packed",
        "silu_colmajor": "op=activation_quantize fp8_block rows=contiguous scale_layout=columns",
        "silu_per_block": "op=activation_quantize fp8_block",
        "ep_gather": "op=combine rows=contiguous",
    }
    for tactic, line in lines.items():
        (result,) = moecheck.check(
            kernel, line, tactic=tactic, no_properties=True, no_identify=True, threads=1
        )
        assert result["verdict"] == "bit-exact", tactic


def test_the_harness_masked_rows_pass_through_a_batched_class():
    lines = ["bf16 rows=masked load=zipf tokens=21", "bf16 rows=masked tokens=0", "fp16 rows=masked ep=2"]
    results = moecheck.check(moe, *lines, no_properties=True, no_identify=True, threads=1)
    assert [r["status"] for r in results] == ["pass"] * len(lines)
    assert results[0]["implementation"] == "BatchedTritonExperts"


@pytest.mark.parametrize(("rows", "unit"), [(64, "sm90_widened_fp8"), (65, "sm90_wgmma_fp8")])
def test_tritons_declared_unit_follows_its_tile(rows, unit, monkeypatch):
    monkeypatch.setattr(_vllm_arithmetic, "is_known_triton", lambda: True)
    (tensors, params), _ = grouped(layer("fp8_block"), "masked")
    tensors["x"] = torch.empty(8, rows, params["hidden"], device="meta")
    params["tactic"] = "batched_triton"
    assert DECLARED.profile(tensors, params)["unit"] == unit
    assert DECLARED.profile(tensors, params | {"limit": 1.3}) is None  # it would round that


@pytest.mark.parametrize(
    ("shape", "options", "tactics"),
    [
        ((4, 9, 256), {"rows": "masked", "scale_layout": "packed"}, ["silu_masked"]),
        ((128, 256), {"rows": "contiguous", "scale_layout": "columns"}, ["silu_colmajor", "silu_per_block"]),
        ((9, 256), {"scale_layout": "columns"}, ["silu_per_block"]),
    ],
)
def test_an_activation_kernel_gets_only_the_layouts_that_it_writes(shape, options, tactics):
    params = layer("fp8_block")[1] | {"op": "activation_quantize", **options}
    assert DECLARED.tactics({"z": torch.empty(shape, device="meta")}, params) == tactics
