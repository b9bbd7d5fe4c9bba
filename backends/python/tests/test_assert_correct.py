import enum
import tempfile
import types

import pytest
import torch
from ordinary_kernels import bf16_call, block_fp8_call, fused_experts, int4_call, int8_call

import moecheck

pytestmark = pytest.mark.filterwarnings("error::moecheck.WeakCheck")


@pytest.mark.parametrize("make", [bf16_call, block_fp8_call, int4_call])
def test_one_line_passes_a_right_kernel_and_catches_a_gain_of_two_percent(make, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    arguments, options = make()
    out = fused_experts(*arguments, **options)
    options["arch"] = "sm_90"  # whose FP8 unit gives the widest bound
    assert moecheck.assert_correct(out, *arguments, **options)["rows_checked"] == 33
    with pytest.raises(AssertionError, match="wrong"):
        moecheck.assert_correct((out.float() * 1.02).bfloat16(), *arguments, **options)


@pytest.mark.parametrize(
    ("scheme", "call"),
    [
        ("fp8_block", block_fp8_call(block=64)),
        ("fp8_block_a16", block_fp8_call(flag="use_fp8_w8a16")),
        ("int8_a16", int8_call()),
        ("int8_group_a16", int8_call(group=64)),
    ],
)
def test_the_flags_and_the_scales_tell_a_pair_of_formats(scheme, call):
    arguments, options = call
    out = fused_experts(*arguments, **options)
    assert moecheck.assert_correct(out, *arguments, **options)["scheme"] == scheme
    with pytest.raises(moecheck.WrongOutput):
        moecheck.assert_correct((out.float() * 1.02).bfloat16(), *arguments, **options)


def test_an_ordinary_function_is_sent_only_the_pairs_that_it_lists():
    kernel = moecheck.fused_moe(fused_experts, ["fp8_block_a16", "int8_a16", "int8_group_a16"], device="cpu")
    lines = ["fp8_block_a16", "int8_a16", "int8_group_a16 group_size=32"]
    results = moecheck.check(kernel, *lines, no_identify=True, no_properties=True)
    assert [result["status"] for result in results] == ["pass"] * 3
    with pytest.raises(moecheck.CheckFailed, match="not among its `schemes`"):
        moecheck.check(kernel, "nvfp4_a16", no_identify=True)


def test_the_error_shows_where_and_what_was_expected():
    arguments, _ = bf16_call()
    right = fused_experts(*arguments)
    out = right.clone()
    out[5] = 0
    with pytest.raises(moecheck.WrongOutput, match="token 5") as caught:
        moecheck.assert_correct(out, *arguments)
    assert caught.value.wrong.any(1).nonzero().flatten().tolist() == [5]
    torch.testing.assert_close(caught.value.expected, right, atol=2e-3, rtol=2e-2)


class Activation(enum.Enum):
    GPT_OSS = "swigluoai"


@pytest.mark.parametrize(
    ("run", "told"),
    [
        ({"activation": "gelu"}, {"activation": "gelu"}),
        ({"activation": "swigluoai"}, {"activation": Activation.GPT_OSS}),
        ({"activation": "swigluoai"}, {"gemm1_alpha": 1.702, "gemm1_limit": 7.0}),
        ({"activation": "swigluoai"}, {"alpha": 1.702, "beta": 1.0, "limit": 7.0, "interleaved": True}),
        (
            {"activation": "gelu"},
            {"moe_runner_config": types.SimpleNamespace(activation="gelu", is_gated=True)},
        ),
    ],
)
def test_the_frameworks_keywords_change_the_layer(run, told):
    arguments, _ = bf16_call()
    out = fused_experts(*arguments, **run)
    assert moecheck.assert_correct(out, *arguments, inplace=False, **told)["status"] == "pass"
    with pytest.raises(moecheck.WrongOutput):
        moecheck.assert_correct(out, *arguments)


def test_one_rank_of_expert_parallelism_with_a_quant_config():
    (a, w1, w2, weights, ids), options = block_fp8_call()
    expert_map = torch.tensor([-1, -1, -1, -1, 0, 1, 2, 3])
    options |= {name: options[name][4:] for name in ("w1_scale", "w2_scale")}
    arguments = (a, w1[4:], w2[4:], weights, ids)
    out = fused_experts(*arguments, expert_map=expert_map, **options)
    told = {"quant_config": types.SimpleNamespace(**options), "global_num_experts": 8}
    assert moecheck.assert_correct(out, *arguments, expert_map=expert_map, **told)["scheme"] == "fp8_block"
    with pytest.raises(ValueError, match="global_num_experts is 8"):
        moecheck.assert_correct(out, *arguments, **told)


def test_data_that_proves_little_does_not_pass_quietly():
    (a, *rest), _ = bf16_call()
    with pytest.raises(moecheck.Inconclusive):
        moecheck.assert_correct(torch.zeros_like(a), torch.zeros_like(a), *rest)
    a[3] = torch.nan
    with pytest.warns(moecheck.WeakCheck, match="were compared"):
        moecheck.assert_correct(fused_experts(a, *rest), a, *rest)
    one_token, options = block_fp8_call(m=1)
    with pytest.warns(moecheck.WeakCheck, match="5% too large"):
        moecheck.assert_correct(fused_experts(*one_token, **options), *one_token, **options, arch="sm_90")


def test_mistakes_are_named():
    arguments, options = block_fp8_call()
    out = fused_experts(*arguments, **options)
    with pytest.raises(TypeError, match="did you mean 'a1_scale'"):
        moecheck.assert_correct(out, *arguments, **options, a1scale=out)
    with pytest.raises(ValueError, match="need w1_scale"):
        moecheck.assert_correct(out, *arguments)
    with pytest.raises(ValueError, match="use_int8_w8a8 is set"):
        moecheck.assert_correct(out, *arguments, **options, use_int8_w8a8=True)
    with pytest.raises(ValueError, match=r"out must be BF16\[33,256\]"):
        moecheck.assert_correct(out[1:], *arguments, **options)
    with pytest.raises(ValueError, match="pass a copy"):
        moecheck.assert_correct(arguments[0], *arguments, **options)


def test_the_callers_flushing_of_subnormals_does_not_reach_the_reference():
    x = torch.full((1, 32), 2.0**-130).bfloat16()
    tensors = {"x": x, "w13": torch.ones(1, 32, 32).bfloat16(), "w2": torch.ones(1, 32, 32).bfloat16()}
    tensors |= {"topk_ids": torch.zeros(1, 1).int(), "topk_weights": torch.ones(1, 1)}
    params = {"scheme": "bf16", "activation": "identity", "gated": False}
    torch.set_flush_denormal(True)
    try:
        out = moecheck.reference(tensors, params)["out"]
    finally:
        torch.set_flush_denormal(False)
    assert out.flatten().tolist() == [2.0**-120] * 32


def test_the_reference_runs_a_profile_that_declares_only_its_splits():
    (x, w13, w2, weights, ids), _ = bf16_call(m=2)
    tensors = {"x": x, "w13": w13, "w2": w2, "topk_weights": weights, "topk_ids": ids}
    split = moecheck.reference(tensors, {"scheme": "bf16"}, {"splits": 2, "narrow_splits": True})
    assert torch.equal(split["out"], moecheck.reference(tensors, {"scheme": "bf16"})["out"])
