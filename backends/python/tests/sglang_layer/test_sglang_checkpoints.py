"""A case's weights as the checkpoints that SGLang loads."""

import pytest
import torch
from layer_cases import GPT_OSS, E, H, W, layer

from moecheck.adapters.sglang_layer.checkpoint import shards_of, tensors_of
from moecheck.adapters.sglang_layer.formats import format_of, parameter_names
from moecheck.adapters.sglang_layer.spec import SCHEMES, layer_arguments, spec_of


def stored(tensors, params, runner="auto"):
    spec = spec_of(tensors, params)
    form = format_of(spec, runner)
    return spec, form, tensors_of(tensors, params, spec, form)


def unpacked_awq(words):
    """As AutoAWQ defines it: nibble j of a word is output (0, 2, 4, 6, 1, 3, 5, 7)[j] of its eight."""
    values = torch.empty(*words.shape, 8, dtype=torch.uint8)
    for nibble, output in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        values[..., output] = (words >> (4 * nibble)) & 15
    return values.flatten(-2).mT


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme != "fp16"])
def test_every_weight_of_a_case_is_stored_once(scheme):
    tensors, params = layer(scheme, bias=True, static=scheme.endswith("fp8_tensor"))
    spec, form, checkpoint = stored(tensors, params)
    assert sorted(checkpoint) == sorted(parameter_names(spec, form))
    assert len(checkpoint) == len(tensors.keys() - {"x", "topk_ids", "topk_weights"})
    assert all(len(tensor) == E for tensor in checkpoint.values())


def test_awq_holds_the_codes_and_zero_points():
    tensors, params = layer("int4_a16")
    spec, form, checkpoint = stored(tensors, params)
    codes = torch.stack((tensors["w13"] & 15, tensors["w13"] >> 4), dim=-1).flatten(-2)
    weights = shards_of("w13_qweight", checkpoint["w13_qweight"][3], spec, form)
    zeros = shards_of("w13_qzeros", checkpoint["w13_qzeros"][3], spec, form)
    scales = shards_of("w13_scales", checkpoint["w13_scales"][3], spec, form)
    for shard, rows in (("w1", slice(W)), ("w3", slice(W, None))):
        assert torch.equal(unpacked_awq(weights[shard]), codes[3, rows])
        assert torch.equal(unpacked_awq(zeros[shard]), tensors["w13_zero"][3, rows])
        assert torch.equal(scales[shard].T, tensors["w13_scale"][3, rows])


@pytest.mark.parametrize("scheme", ["int8_a16", "int8_group_a16"])
def test_int8_is_packed_as_compressed_tensors_does(scheme):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    tensors, params = layer(scheme)
    tensors["w2"] = torch.randint(-128, 128, tensors["w2"].shape, dtype=torch.int8)
    *_, checkpoint = stored(tensors, params)
    assert torch.equal(checkpoint["w2_weight_packed"][3], helpers.pack_to_int32(tensors["w2"][3], 8))


def test_gptq_packs_four_inputs_into_a_word():
    tensors, params = layer("int8_group_a16", group_size=32)
    tensors["w13"] = torch.randint(-128, 128, tensors["w13"].shape, dtype=torch.int8)
    spec, form, checkpoint = stored(tensors, params, "triton")
    words = shards_of("w13_qweight", checkpoint["w13_qweight"][3], spec, form)["w3"]
    for byte in range(4):
        assert torch.equal(((words >> 8 * byte) & 255) - 128, tensors["w13"][3, W:, byte::4].T.int())
    scales = shards_of("w13_scales", checkpoint["w13_scales"][3], spec, form)["w3"]
    assert torch.equal(scales.T, tensors["w13_scale"][3, W:])


def test_w4afp8_holds_signed_nibbles():
    tensors, params = layer("int4_fp8_tensor", static=True)
    codes = stored(tensors, params)[2]["w2_weight"]
    assert torch.equal(codes << 4 >> 4, (tensors["w2"] & 15).to(torch.int8) - 8)
    assert torch.equal(codes >> 4, (tensors["w2"] >> 4).to(torch.int8) - 8)


def test_w4afp8_refuses_other_groups():
    with pytest.raises(NotImplementedError, match="groups are 128 wide"):
        stored(*layer("int4_fp8_tensor", group_size=32))


def test_a_refined_shard_keeps_its_blocks():
    assert stored(*layer("fp8_block", group_size=64))[1].config["weight_block_size"] == [64, 64]


def test_a_scale_for_each_matrix_goes_to_both_halves_unless_they_differ():
    spec, form, _ = stored(*layer("fp8_tensor"))
    for scale, expected in ((torch.tensor(2.0), [2, 2]), (torch.tensor([2.0, 3.0]), [2, 3])):
        shards = shards_of("w13_weight_scale", scale, spec, form)
        assert [shards[name].shape for name in ("w1", "w3")] == [(), ()]
        assert [shards[name].item() for name in ("w1", "w3")] == expected


def test_an_ungated_expert_has_one_shard():
    spec, form, checkpoint = stored(*layer("bf16", gated=False, activation="relu2"))
    shards = shards_of("w13_weight", checkpoint["w13_weight"][0], spec, form)
    assert {name: shard.shape for name, shard in shards.items()} == {"w1": (W, H)}


def test_a_fused_shared_expert_comes_last():
    tensors, params = layer("bf16", shared_fused=True)
    spec, _, checkpoint = stored(tensors, params)
    assert torch.equal(checkpoint["w2_weight"][E], tensors["shared_w2"])
    assert (layer_arguments(spec)["num_experts"], layer_arguments(spec)["top_k"]) == (E + 1, 3)


def test_fnuz_weights_keep_their_values_as_e4m3fn():
    tensors, params = layer("fp8_tensor", fnuz=True)
    *_, checkpoint = stored(tensors, params)
    expected = tensors["w2"].view(torch.float8_e4m3fnuz).float() * tensors["w2_scale"][:, None, None]
    assert torch.equal(
        checkpoint["w2_weight"].float() * checkpoint["w2_weight_scale"][:, None, None], expected
    )


@pytest.mark.parametrize(
    ("scheme", "options", "runner", "method", "flag"),
    [
        ("mxfp4_a16", {}, "marlin", "mxfp4", None),
        ("mxfp4_a16", {}, "humming", "fp8", None),
        ("mxfp4_a8", {}, "auto", "fp8", None),
        ("mxfp4_a8", GPT_OSS, "auto", "mxfp4", None),
        ("int4_a16", {}, "triton", "awq", "moe_wna16"),
        ("int8_group_a16", {}, "triton", "gptq", "moe_wna16"),
        ("int8_group_a16", {}, "marlin", "compressed-tensors", None),
        ("int4_fp8_tensor", {"static": True}, "auto", "w4afp8", None),
        ("int4_fp8_tensor", {}, "auto", "compressed-tensors", None),
        ("fp8_block", {}, "humming", "fp8", "humming"),
        ("bf16", {}, "humming", None, None),
    ],
)
def test_the_format_suits_the_runner(scheme, options, runner, method, flag):
    _, form, _ = stored(*layer(scheme, **options), runner)
    assert (form.method, form.flag) == (method, flag)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"limit": 10.0}, {"swiglu_limit": 10.0}),
        ({"activation": "silu_step", "limit": 7.0}, {"gemm1_clamp_limit": 7.0}),
        (GPT_OSS, {"gemm1_alpha": 1.702, "gemm1_beta": 1.0, "gemm1_clamp_limit": 7.0}),
        ({"activation": "situ", "alpha": 4.0, "beta": 25.0}, {"gemm1_alpha": 4.0, "gemm1_clamp_limit": 25.0}),
    ],
)
def test_each_clamp_has_its_own_argument(options, expected):
    arguments = layer_arguments(spec_of(*layer("bf16", **options)))
    assert {
        name: value for name, value in arguments.items() if name.startswith(("gemm1", "swiglu"))
    } == expected
