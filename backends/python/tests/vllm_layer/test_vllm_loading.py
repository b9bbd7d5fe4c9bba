"""What the real vLLM holds once its loader has had a case's weights."""

import pytest
import torch
from layer_cases import GPT_OSS, layer
from real_vllm import loaded

from moecheck.adapters.vllm_layer import layer as layer_module
from moecheck.tensors import dequantized

SCHEMES = (
    "bf16",
    "fp8_tensor",
    "fp8_channel",
    "fp8_block",
    "int8",
    "int4_a16",
    "mxfp8",
    "mxfp4",
    "mxfp4_a16",
)
# vLLM's parameter for each of moecheck's tensors, after "w13_" or "w2_".
NAMES = {"": ("weight", "weight_packed"), "_scale": ("weight_scale", "weight_scale_inv")}


@pytest.fixture
def unconverted(monkeypatch):
    """Gives the RoutedExperts as loaded, before a kernel has its weights rearranged."""
    monkeypatch.setattr(layer_module, "finish_loading", lambda runner: None)
    return lambda case, tactic="auto": loaded(case, tactic).runner.routed_experts


def held_as(experts, name):
    matrix, separator, part = name.partition("_")
    names = [f"{matrix}_{ending}" for ending in NAMES[separator + part]]
    return next(getattr(experts, name) for name in names if hasattr(experts, name))


def bytes_of(tensor):
    return tensor.detach().flatten().view(torch.uint8)


@pytest.mark.parametrize("scheme", [*SCHEMES, "mxfp4_a8", "nvfp4"])
@pytest.mark.parametrize("rank", [{}, {"second_rank": True}, {"tp_size": 4, "tp_rank": 2}], ids=str)
def test_every_code_and_scale_arrives_in_its_place(unconverted, scheme, rank):
    case = layer(scheme, **rank)
    experts = unconverted(case)
    assert (experts.moe_config.tp_rank, experts.moe_config.ep_rank) == (
        rank.get("tp_rank", 0),
        int("second_rank" in rank),
    )
    for name in case[0].keys() & {"w13", "w2", "w13_scale", "w2_scale"}:
        held, given = held_as(experts, name), case[0][name]
        if (scheme, name) == ("fp8_tensor", "w13_scale"):
            given = given[:, None].repeat(1, 2)
        assert torch.equal(bytes_of(held), bytes_of(given)), name


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        *((scheme, {}) for scheme in ("fp8_tensor_a16", "fp8_channel_a16", "fp8_block_a16", "nvfp4_a16")),
        *((scheme, {}) for scheme in ("nvfp4_token", "mxfp4_fp8_block")),
        *((scheme, {"group_size": 128, "intermediate": 256}) for scheme in ("int4_a8", "int4_int8")),
        ("fp8_block", {"group_size": 64, "intermediate": 192}),
    ],
    ids=str,
)
def test_so_do_those_of_the_opt_in_schemes(unconverted, scheme, options):
    case = layer(scheme, tp_size=4, tp_rank=2, **options)
    experts = unconverted(case)
    for name in ("w13", "w2", "w2_scale"):
        assert torch.equal(bytes_of(held_as(experts, name)), bytes_of(case[0][name])), name


@pytest.mark.parametrize(("scheme", "options"), [("int8_a16", {}), ("int8_group_a16", {"group_size": 64})])
def test_weight_only_int8_is_packed_as_compressed_tensors_packs_it(unconverted, scheme, options):
    from compressed_tensors.compressors import unpack_from_int32

    case = layer(scheme, tp_size=2, tp_rank=1, **options)
    case[0]["w2"][:, 0] *= -1
    experts = unconverted(case, "marlin")
    for name in ("w13", "w2"):
        codes, scale = case[0][name][3], case[0][f"{name}_scale"]
        assert torch.equal(unpack_from_int32(held_as(experts, name)[3], 8, codes.shape), codes)
        assert torch.equal(held_as(experts, f"{name}_scale").view(scale.shape), scale.bfloat16())


def test_nvfp4s_scales_per_tensor_are_not_inverted(unconverted):
    case = layer("nvfp4")
    experts = unconverted(case)
    assert torch.equal(experts.w13_weight_scale_2, case[0]["w13_scale2"][:, None].repeat(1, 2))
    assert torch.equal(experts.w2_weight_scale_2, case[0]["w2_scale2"])
    assert (experts.w13_input_scale.unique().item(), experts.w2_input_scale.unique().item()) == (0.25, 8)


def test_gpt_oss_gets_gate_and_up_interleaved(unconverted):
    case = layer("mxfp4_a16", bias=True, **GPT_OSS)
    experts = unconverted(case)
    for held, name in (
        (experts.w13_weight, "w13"),
        (experts.w13_weight_scale, "w13_scale"),
        (experts.w13_bias, "b13"),
    ):
        gate, up = case[0][name].chunk(2, dim=1)
        assert torch.equal(held[:, 0::2].float(), gate.float())
        assert torch.equal(held[:, 1::2].float(), up.float())


def test_int4_with_zero_points_has_the_cases_values_by_vllms_own_arithmetic():
    case = layer("int4_a16")
    experts = loaded(case, "emulation").runner.routed_experts
    for name in ("w13", "w2"):
        assert torch.equal(getattr(experts, f"{name}_weight"), dequantized(*case, name).bfloat16())


def test_deepgemms_loader_changes_the_weights_as_declared():
    case = layer("fp8_block")
    experts = loaded(case, "deep_gemm").runner.routed_experts
    blocks = dequantized(*case, "w2").view(8, 2, 128, 1, 128)
    scales = (blocks.abs().amax(dim=(2, 4), keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    assert torch.equal(experts.w2_weight_scale_inv, scales.view(8, 2, 1))
    assert torch.equal(bytes_of(experts.w2_weight), bytes_of((blocks / scales).to(torch.float8_e4m3fn)))
    assert not torch.equal(bytes_of(experts.w2_weight), bytes_of(case[0]["w2"]))


def test_a_tensor_that_the_loader_skips_is_an_error(monkeypatch):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    monkeypatch.setattr(RoutedExperts, "_map_global_expert_id_to_local_expert_id", lambda self, expert: -1)
    with pytest.raises(RuntimeError, match="skipped w13_weight of expert 0"):
        loaded(layer("bf16"), "auto")
