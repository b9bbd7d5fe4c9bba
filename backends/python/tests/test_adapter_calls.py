"""What the adapters hand to libraries that need a GPU, seen through stand-ins.

With MOECHECK_LIBRARY_SOURCES, a list of wheels or of folders that hold the packages, every name and call is
also compared with the libraries' source.
"""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import fake_grouped_gemms
import pytest
import torch
from fake_libraries import PACKAGES, Call, Fake, Libraries, compare_with_source, has_source, member
from layer_cases import (
    DEEPSEEK,
    GPT_OSS,
    INPUTS,
    SOFTMAX,
    E,
    H,
    K,
    T,
    W,
    grouped,
    layer,
    plain_first_routes,
    plain_layer,
)

import moecheck
from moecheck._declaration import declaration_of
from moecheck._dtypes import as_bytes
from moecheck.adapters import _by_name, _flashinfer, aiter, flashinfer_cutlass, flashinfer_trtllm, megamoe

E4M3, U8, F32, I32, BF16 = torch.float8_e4m3fn, torch.uint8, torch.float32, torch.int32, torch.bfloat16
MEGA_MOE_CONFIG = "aiter.ops.flydsl.kernels.mega_moe.mega_moe_config"
KUNLUN_METHOD = "KunlunCompressedTensorsW8A8Int8MoEMethod"


def shuffle_rows(matrix, tile):
    assert tile == 128
    return matrix.unflatten(0, (-1, 8, 4)).transpose(1, 2).flatten(0, 2)


def swizzle(scales):
    return scales.reshape(-1, 4, 32, scales.shape[-1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def routed(x, logits, *_, **__):
    return torch.rand(len(x), K), torch.zeros(len(x), K, dtype=I32)


def cutlass_runner(*, use_fused_finalize, **_):
    """20 configurations, those swapped, and 6 for Ampere. 12 of the 20 can fuse the finalize."""
    counts = {
        "get_gemm1_tactic_count": lambda: 46,
        "get_gemm2_tactic_count": lambda: 46 + 24 * use_fused_finalize,
    }
    return SimpleNamespace(fused_moe_runner=SimpleNamespace(**counts))


def mega_moe_config(tokens, capacity, **_):
    if tokens == 0:
        raise ValueError("tokens must be positive")
    return SimpleNamespace(p2p_quant="fp8_blockwise_1x32" if capacity >= 1024 else "none")


def kunlun_method(libraries):
    path = f"vllm_kunlun.quantization.compressed_tensors.compressed_tensors_moe.{KUNLUN_METHOD}"
    methods = ("process_weights_after_loading", "apply_monolithic")
    return type(KUNLUN_METHOD, (), {name: Fake(f"{path}.{name}", libraries) for name in methods})


BEHAVIOURS = {
    "reorder_rows_for_gated_act_gemm": lambda m: torch.stack(m.chunk(2), dim=1).flatten(0, 1),
    "shuffle_matrix_a": shuffle_rows,
    "shuffle_matrix_sf_a": lambda scales, tile: swizzle(shuffle_rows(scales, tile)),
    "block_scale_interleave": swizzle,
    "convert_to_block_layout": lambda m, block: m.unflatten(1, (-1, block)).transpose(0, 1).contiguous(),
    "fp4_quantize": lambda x, _, **__: (torch.zeros(T, H // 2, dtype=U8), torch.zeros(T, H // 16, dtype=U8)),
    "mxfp8_quantize": lambda x, **_: (x.to(E4M3), torch.zeros(T * H // 32, dtype=U8)),
    **dict.fromkeys(("shuffle_weight", "shuffle_weight_a16w4"), lambda w, *_, **__: w.clone()),
    **dict.fromkeys(("e8m0_shuffle", "shuffle_scale_a16w4"), lambda scales, *_: scales.clone()),
    "fused_topk": routed,
    "MoERunner": cutlass_runner,
    "select_mega_moe_config": mega_moe_config,
    **fake_grouped_gemms.BEHAVIOURS,
}


@pytest.fixture
def libraries(monkeypatch):
    properties = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    for module in (aiter, megamoe):
        monkeypatch.setattr(module, "is_gfx950", lambda: True)
    for module in (flashinfer_cutlass, flashinfer_trtllm):
        monkeypatch.setattr(module, "_autotuning", _flashinfer.Autotuning())
    # Other tests import the real ones.
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        monkeypatch.delitem(sys.modules, name)
    fakes = Libraries(dict(BEHAVIOURS))
    fakes.behaviours[f"class {KUNLUN_METHOD}"] = kunlun_method(fakes)
    monkeypatch.setattr(sys, "meta_path", [fakes, *sys.meta_path])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C._distributed_c10d, "_register_process_group", lambda *_: None)
    with mock.patch.dict(os.environ):
        yield fakes
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]
    for module in (_flashinfer, flashinfer_cutlass, megamoe):
        for function in vars(module).values():
            getattr(function, "cache_clear", lambda: None)()


@pytest.fixture
def hopper(libraries, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    # It needs Triton. The stand-in for matmul_ogs computes the same from the epilogue's constants.
    monkeypatch.setitem(sys.modules, "moecheck.adapters._ogs_swiglu", SimpleNamespace(swiglu=None))
    return libraries


def output_of(name, tensors, params):
    kernel = getattr(_by_name, name)
    declared = declaration_of(kernel)
    for library in declared.requires:
        __import__(library)
    shapes = {key: tensor.to("meta") for key, tensor in tensors.items()}
    tactics = declared.tactics(shapes, params) if callable(declared.tactics) else declared.tactics
    params = {"tactic": tactics[0], **params}
    declared.accept(shapes, params)
    if callable(declared.profile):
        declared.profile(shapes, params)
    weights = {key: tensor.clone() for key, tensor in tensors.items() if key not in INPUTS}
    inputs = {key: tensors[key] for key in INPUTS if key in tensors}
    return kernel({**declared.prepare(weights, params), **inputs}, params)


def run(name, tensors, params):
    output_of(name, tensors, params)
    return tensors


def kinds(arguments, *names):
    return [(tuple(arguments[name].shape), arguments[name].dtype) for name in names]


QUANTIZED = ["fp8_block", "mxfp8", "nvfp4"]
ROUTERS = [{"routing": SOFTMAX}, {"routing": DEEPSEEK}]
# For each adapter: the call that does the work, and cases that between them take every path.
CASES = {
    "flashinfer": (
        "trtllm_fp4_block_scale_routed_moe",
        [
            (s, {"limit": 7.0, **r})
            for s in ("bf16", "mxfp4_a8", "mxfp4_a16", *QUANTIZED)
            for r in ({}, *ROUTERS)
        ]
        + [("fp8_tensor", {"static": True, "tactic": "auto", **r}) for r in ({}, *ROUTERS)]
        + [(scheme, GPT_OSS) for scheme in ("bf16", *QUANTIZED)],
    ),
    "flashinfer-cutlass": (
        "cutlass_fused_moe",
        [
            ("bf16", {"bias": True, **GPT_OSS}),
            ("nvfp4", {"activation": "situ"}),
            ("mxfp4_a8", {"second_rank": True, "tactic": "auto"}),
        ],
    ),
    "aiter": (
        "fused_moe",
        [
            ("mxfp4", {"activation": "situ"}),
            ("mxfp4_a8", GPT_OSS),
            *(("fp8_block", r) for r in ROUTERS),
            ("bf16", {"routing": {**SOFTMAX, "n_group": 2, "group_score": "max"}}),
        ],
    ),
    "aiter-megamoe": ("MegaMoEV2().forward", [("mxfp4_a8", {"shared_fused": True})]),
    "vllm-megamoe": ("DeepseekV4AiterMegaMoEExperts", [("mxfp4_a8", {"shared_fused": True})]),
    "kunlun": ("apply_monolithic", [("int8", router) for router in ROUTERS]),
}


@pytest.mark.parametrize("name", CASES)
def test_names_and_calls_fit_the_source(name, libraries):
    entry, cases = CASES[name]
    for scheme, options in cases:
        run(name, *layer(scheme, **options))
    path = libraries.all(entry)[0].path
    libraries.names.discard(f"{MEGA_MOE_CONFIG}.build_mega_moe_bundle_plan")  # only asked whether it is there
    if not has_source(path.partition(".")[0]):
        pytest.skip(f"MOECHECK_LIBRARY_SOURCES does not hold {path.partition('.')[0]}")
    assert path in compare_with_source(libraries)


def test_the_comparison_notices_a_wrong_argument(libraries):
    if not has_source("flashinfer"):
        pytest.skip("MOECHECK_LIBRARY_SOURCES does not hold flashinfer")
    libraries.calls.append(Call("flashinfer.shuffle_matrix_a", (None,), {"tile": 128}))
    with pytest.raises(AssertionError, match="shuffle_matrix_a"):
        compare_with_source(libraries)


@pytest.mark.parametrize(
    ("name", "scheme", "options", "reason"),
    [
        ("flashinfer", "bf16", {"bias": True}, "expert_bias"),
        ("flashinfer", "fp8_tensor", {}, "scales=static"),
        ("flashinfer", "bf16", {"unsummed": True}, "does not take unsummed"),
        ("flashinfer", "fp8_tensor", {"static": True, "limit": 7.0}, r"activation silu\+limit"),
        ("flashinfer", "nvfp4", {"hidden": 384}, "multiple of 256"),
        ("flashinfer", "mxfp4_a8", {"activation": "silu_step", "limit": 7.0}, "only nvfp4 has silu_step"),
        (
            "flashinfer",
            "bf16",
            {"routing": {**SOFTMAX, "post": "none"}, "experts": 512},
            "Default router has no",
        ),
        ("flashinfer", "bf16", {"routing": DEEPSEEK, "experts": 256}, "at most 32 experts"),
        ("flashinfer", "fp8_block", {"routing": DEEPSEEK, "top_k": 4}, "so many routes"),
        ("flashinfer-cutlass", "bf16", {"tactic": "fastest"}, "no tactic fastest"),
        ("aiter", "fp8_block", {"fnuz": True}, "e4m3fn"),
        ("aiter", "bf16", {"activation": "situ"}, "only for MXFP4"),
        ("aiter", "mxfp4_a8", {"intermediate": 192}, "multiples of 128"),
        ("aiter", "mxfp4_a16", {"activation": "situ", "bias": True}, "does not take expert_bias"),
        ("aiter-megamoe", "mxfp4_a8", {"second_rank": True, "ranks": 2}, "rank r on device r"),
        ("flashinfer-cutlass", "bf16", {"routing": SOFTMAX}, "use route=given"),
        ("aiter-megamoe", "mxfp4_a8", {"second_rank": True}, "does not take ep"),
        ("kunlun", "int8", {}, "use route=logits"),
        ("deepgemm", "bf16", {"hidden": 200}, "multiples of 64"),
        ("deepgemm", "fp8_block", {}, "only on Hopper"),
        ("deepgemm", "bf16", {"tactic": "vllm", "limit": 3.0}, "plain SiLU"),
        ("liger", "fp8_block", {}, "the scheme fp8_block"),
        ("liger", "bf16", {"limit": 7.0}, "the activation silu.limit"),
        ("liger", "bf16", {"second_rank": True}, "does not take ep"),
        ("matmul-ogs", "mxfp4_a16", {}, "only for Hopper"),
        ("humming", "fp8_block", {"hidden": 320}, "whole blocks"),
        ("humming", "mxfp4_a16", {"dtype": "fp16"}, "five bits"),
    ],
)
def test_what_cannot_be_passed_on_is_refused(name, scheme, options, reason, libraries):
    with pytest.raises(NotImplementedError, match=reason):
        run(name, *layer(scheme, **options))


def test_an_unknown_tensor_is_refused(libraries):
    tensors, params = layer("bf16")
    with pytest.raises(NotImplementedError, match="does not take w13_offset"):
        run("aiter", {**tensors, "w13_offset": torch.zeros(1)}, params)


@pytest.mark.parametrize("scheme", ["bf16", "fp8_tensor", "fp8_block", "mxfp8", "nvfp4", "mxfp4_a8"])
def test_trtllm_gets_the_references_layout(scheme, libraries):
    tensors, params = layer(scheme, static=scheme == "fp8_tensor")
    run("flashinfer", tensors, params)
    weights = {name: tensor for name, tensor in tensors.items() if name not in INPUTS}
    expected = moecheck.reference(weights, {"op": "layout", "scheme": scheme, "layout": "trtllm"})
    passed = libraries.calls[-1].kwargs
    names = {"gemm1_weights": "out_w13", "gemm2_weights": "out_w2"}
    names |= {f"{key}_scale": f"{name}_scale" for key, name in names.items() if f"{key}_scale" in passed}
    for key, name in names.items():
        assert torch.equal(as_bytes(passed[key]), as_bytes(expected[name])), key


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("fp8_block", [((T, H), E4M3), ((H // 128, T), F32), ((E, 2 * W, H), E4M3), ((E, 2, 2), F32)]),
        ("mxfp8", [((T, H), E4M3), ((T, H // 32), U8), ((E, 2 * W, H), E4M3), ((E, 2 * W, H // 32), U8)]),
        (
            "nvfp4",
            [((T, H // 2), U8), ((T, H // 16), E4M3), ((E, 2 * W, H // 2), U8), ((E, 2 * W, H // 16), E4M3)],
        ),
    ],
)
def test_trtllm_shapes_and_dtypes(scheme, expected, libraries):
    run("flashinfer", *layer(scheme))
    names = ("hidden_states", "hidden_states_scale", "gemm1_weights", "gemm1_weights_scale")
    assert kinds(libraries.calls[-1].kwargs, *names) == expected


def test_trtllm_constants_are_in_units_of_the_accumulator(libraries):
    tensors = run("flashinfer", *layer("nvfp4", bias=True, second_rank=True, routing=DEEPSEEK, **GPT_OSS))
    passed = libraries.one("trtllm_fp4_block_scale_moe").kwargs
    first, second = 0.25 * tensors["w13_scale2"], 8 * tensors["w2_scale2"]
    assert torch.equal(passed["output1_scale_gate_scalar"], first)
    assert torch.equal(passed["output1_scale_scalar"], first / 8)
    assert torch.equal(passed["output2_scale_scalar"], second)
    assert torch.allclose(passed["gemm1_clamp_limit"] * first, torch.tensor(7.0))
    assert torch.allclose(passed["gemm1_beta"] * first, torch.tensor(1.0))
    assert torch.allclose(passed["gemm2_bias"] * second[:, None], torch.tensor(1.0))
    keys = ("local_expert_offset", "local_num_experts", "n_group", "topk_group", "routed_scaling_factor")
    assert [passed[key] for key in keys] == [4, 4, 4, 2, 2.5]
    assert member(passed["routing_method_type"]) == "DeepSeekV3"


def test_packed_routes_keep_their_id_under_a_negative_weight(libraries):
    tensors, params = layer("bf16")
    tensors["topk_ids"][0], tensors["topk_weights"][0] = torch.tensor([5, E]), -0.5
    run("flashinfer", tensors, params)
    packed = libraries.one("trtllm_bf16_routed_moe").kwargs["topk_ids"]
    assert packed.dtype == I32
    assert [word & 0xFFFFFFFF for word in packed[0].tolist()] == [0x0005BF00, 0xFFFFBF00]


def test_a_biased_router_without_groups_has_one(libraries):
    tensors, params = layer("fp8_block", routing=DEEPSEEK)
    run("flashinfer", tensors, {**params, "routing": {**DEEPSEEK, "n_group": 1, "topk_group": 1}})
    run("flashinfer", *layer("fp8_block", routing=SOFTMAX))
    calls = libraries.all("trtllm_fp8_block_scale_moe")
    assert [(call.kwargs["n_group"], call.kwargs["topk_group"]) for call in calls] == [(1, 1), (None, None)]


def test_cutlass_tactics_select_different_kernels(libraries):
    for tactic in ("fused", "unfused"):
        run("flashinfer-cutlass", *layer("bf16", tactic=tactic))
    fused, unfused = (call.kwargs for call in libraries.all("cutlass_fused_moe"))
    assert fused["use_fused_finalize"] and fused["profile_ids"][1] - 46 in range(20, 32)
    assert not unfused["use_fused_finalize"] and unfused["profile_ids"] == [-1, -1]


def test_cutlass_offers_only_what_the_device_has(libraries, monkeypatch):
    assert declaration_of(flashinfer_cutlass.moe).tactics(*layer("fp8_block")) == ["unfused", "auto"]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    with pytest.raises(NotImplementedError, match="no kernels for sm_80"):
        run("flashinfer-cutlass", *layer("bf16"))


@pytest.mark.parametrize(
    ("name", "untuned", "entry"),
    [
        ("flashinfer", "default", "trtllm_bf16_routed_moe"),
        ("flashinfer-cutlass", "unfused", "cutlass_fused_moe"),
    ],
)
def test_auto_tunes_once_and_leaves_no_tile_behind(name, untuned, entry, libraries):
    for tactic in ("auto", "auto", untuned):
        run(name, *layer("bf16", tactic=tactic))
    steps = [call.path.rpartition(".")[2] for call in libraries.calls]
    steps = [step for step in steps if step in ("autotune", "clear_cache", entry)]
    assert steps == ["autotune", entry, entry, entry, "clear_cache", entry]
    assert libraries.all(entry)[0].kwargs["tune_max_num_tokens"] == 8


def test_cutlass_nvfp4(libraries):
    tensors = run("flashinfer-cutlass", *layer("nvfp4", limit=10.0))
    call = libraries.one("cutlass_fused_moe")
    assert kinds(call.args, 0, 1, 2) == [((T, H), BF16), ((T, K), I32), ((T, K), F32)]
    assert torch.equal(call.kwargs["fc1_expert_weights"].view(U8)[:, :W], tensors["w13"][:, W:])
    scales = [
        ((), F32),
        ((E, 2 * W, H // 64), I32),
        ((E,), F32),
        ((), F32),
        ((E, H, W // 64), I32),
        ((E,), F32),
    ]
    assert kinds(call.kwargs["quant_scales"], *range(6)) == scales
    assert call.kwargs["swiglu_limit"].tolist() == [10.0] * E


def test_aiter_drops_routes_by_a_spare_id(libraries):
    tensors, params = layer("mxfp4", second_rank=True, shared_fused=True, limit=10.0)
    tensors["topk_ids"][0, 0] = -1
    run("aiter", tensors, params)
    call = libraries.one("fused_moe")
    _, w13, _, weights, ids = call.args
    assert (w13.shape, w13.dtype, w13.is_shuffled) == ((5, 2 * W, H // 2), torch.float4_e2m1fn_x2, True)
    assert kinds(call.kwargs, "w2_scale") == [((5 * H, W // 32), torch.float8_e8m0fnu)]
    assert call.kwargs["expert_mask"].tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 1, 0]
    assert (ids.dtype, ids[0, 0], ids[:, K].tolist()) == (I32, E + 1, [E + 1, E, E + 1, E, E + 1])
    assert weights[:, K].tolist() == [1.0] * T
    assert (member(call.kwargs["quant_type"]), call.kwargs["swiglu_limit"]) == ("per_1x32", 10.0)


@pytest.mark.parametrize(
    ("scheme", "a8w4", "a4w4"), [("mxfp4", "0", "1"), ("mxfp4_a8", "1", "0"), ("mxfp4_a16", "0", "0")]
)
def test_aiter_is_told_the_activations_format(scheme, a8w4, a4w4, libraries):
    names, seen = ("AITER_BF16_FP8_MOE_BOUND", "AITER_SITUV2_A8W4", "AITER_SITUV2_A4W4"), []
    libraries.behaviours["fused_moe"] = lambda *_, **__: seen.extend(os.environ[name] for name in names)
    run("aiter", *layer(scheme, activation="situ"))
    assert seen == ["0", a8w4, a4w4]


def test_megamoe_numbers_the_experts_of_all_ranks(libraries, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    tensors, params = layer("mxfp4_a8", shared_fused=True, second_rank=True, ranks=2, placement="linear")
    tensors["topk_ids"][:2] = torch.tensor([[3, 4], [-1, 7]])
    run("aiter-megamoe", tensors, params)
    passed = libraries.one("MegaMoEV2").kwargs
    assert [passed[key] for key in ("rank", "world_size", "experts", "topk")] == [1, 2, 10, 3]
    _, weights, ids = libraries.one("MegaMoEV2().forward").args
    assert (ids.dtype, ids[:2].tolist()) == (I32, [[3, 5, 9], [-1, 8, 9]])
    assert weights[:, K].tolist() == [1.0] * T


def test_vllm_megamoe_loads_its_experts_by_their_global_ids(libraries, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    run("vllm-megamoe", *layer("mxfp4_a8", second_rank=True, ranks=2, placement="linear"))
    assert {call.args[-1] for call in libraries.all("weight_loader")} == {4, 5, 6, 7}


def test_megamoe_counts_the_shared_expert(libraries):
    run("aiter-megamoe", *layer("mxfp4_a8", shared_fused=True, capacity=21, limit=10.0))
    passed = libraries.one("MegaMoEV2").kwargs
    assert [passed[key] for key in ("experts", "topk", "max_tok_per_rank", "swiglu_limit")] == [
        9,
        3,
        32,
        10.0,
    ]
    assert kinds(passed, "w1", "w1_scale") == [((9, 2 * W, H // 2), U8), ((9 * 2 * W, H // 32), U8)]
    assert [call.args[2] for call in libraries.all("shuffle_weight_a16w4")] == [True, False]
    assert kinds(libraries.one("forward").args, 0, 1, 2) == [((T, H), BF16), ((T, 3), F32), ((T, 3), I32)]


def test_vllm_megamoe_loads_gate_and_up_apart(libraries):
    tensors = run("vllm-megamoe", *layer("mxfp4_a8"))
    loaded = {call.args[2:]: call.args[1] for call in libraries.all("weight_loader")}
    assert len(loaded) == E * 6
    assert torch.equal(loaded["w13_weight", "w3", 7], tensors["w13"][7, W:])
    assert torch.equal(loaded["w13_weight_scale", "w1", 2], tensors["w13_scale"][2, :W])


def test_vllm_megamoe_tells_every_rank_the_same_batch(libraries):
    run("vllm-megamoe", *layer("mxfp4_a8", capacity=300))
    (context,) = libraries.one("override_forward_context").args
    assert context.dp_metadata.num_tokens_across_dp_cpu.tolist() == [512]


def test_vllm_megamoe_says_when_aiter_is_too_old(libraries):
    __import__("aiter.ops.flydsl.kernels.mega_moe").ops.flydsl.kernels.mega_moe.mega_moe_config = object()
    with pytest.raises(NotImplementedError, match="needs a later AITER"):
        run("vllm-megamoe", *layer("mxfp4_a8"))


def test_megamoe_asks_aiter_how_routes_travel(libraries):
    declared = declaration_of(_by_name.__getattr__("aiter-megamoe"))
    assert (declared.hidden_multiple, declared.intermediate_multiple) == (256, 256)
    assert "route_quant" not in declared.profile(*layer("mxfp4_a8", capacity=512))
    assert declared.profile(*layer("mxfp4_a8"))["route_quant"] == "mxfp8:rceil"


def test_megamoe_refuses_a_rank_without_tokens(libraries):
    tensors, params = layer("mxfp4_a8")
    with pytest.raises(NotImplementedError, match="tokens must be positive"):
        run("aiter-megamoe", {**tensors, "x": tensors["x"][:0]}, params)


def test_kunlun_leaves_the_factor_127_to_the_library(libraries):
    tensors = run("kunlun", *layer("int8", routing=DEEPSEEK))
    call = libraries.one("apply_monolithic")
    assert len(libraries.all("process_weights_after_loading")) == 1
    assert torch.equal(call.args[0].w2_weight_scale, tensors["w2_scale"][..., None])
    assert kinds(vars(call.args[0]), "w13_weight") == [((E, 2 * W, H), torch.int8)]
    assert (call.kwargs["scoring_func"], call.kwargs["routed_scaling_factor"]) == ("sigmoid", 2.5)


GROUPED = {
    "deepgemm": ["bf16", "fp8_block"],
    "matmul-ogs": ["bf16", "mxfp4_a16"],
    "humming": ["fp8_block", "mxfp4_a16", "int4_a16"],
}
GROUPED_SCHEMES = [(name, scheme) for name, schemes in GROUPED.items() for scheme in schemes]


@pytest.mark.parametrize("options", [{}, {"second_rank": True}, GPT_OSS], ids=["plain", "ep", "gpt-oss"])
@pytest.mark.parametrize(
    ("name", "scheme", "tactic"),
    [
        *((*pair, "default") for pair in GROUPED_SCHEMES),
        ("deepgemm", "fp8_block", "vllm"),
        ("matmul-ogs", "bf16", "vllm"),
    ],
)
def test_grouped_gemms_make_a_layer(name, scheme, tactic, options, hopper):
    tensors, params = layer(scheme, bias=name != "deepgemm" and options is GPT_OSS, tactic=tactic, **options)
    tensors["topk_ids"][:3] = torch.tensor([[7, 7], [-1, 6], [-1, -1]])
    for key in ("w13_scale", "w2_scale") if scheme != "bf16" else ():
        tensors[key] = tensors[key] % 3 + 122 if scheme == "mxfp4_a16" else tensors[key] / 256
    out, expected = output_of(name, tensors, params), plain_layer(tensors, params)
    # This looks for misplaced rows and scales. Judging the arithmetic takes the real library.
    assert (out - expected).norm() < (0.1 if scheme == "fp8_block" else 0.02) * expected.norm()
    assert not out[2].any()


@pytest.mark.parametrize(("name", "scheme"), GROUPED_SCHEMES)
def test_calls_of_grouped_gemms_fit_the_source(name, scheme, hopper):
    run(name, *layer(scheme, **GPT_OSS))
    package = hopper.calls[0].path.partition(".")[0]
    if package == "deep_gemm":
        pytest.skip("DeepGEMM defines its functions when it is imported")
    if not has_source(package):
        pytest.skip(f"MOECHECK_LIBRARY_SOURCES does not hold {package}")
    assert compare_with_source(hopper)


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_gemms_are_not_called_without_tokens(name, hopper):
    tensors, params = layer(GROUPED[name][0])
    tensors |= {key: tensors[key][:0] for key in INPUTS if key in tensors}
    assert output_of(name, tensors, params).shape == (0, H)


@pytest.mark.parametrize(("tactic", "calls"), [("default", 0), ("vllm", 4)])
def test_deepgemm_calls_vllm_only_in_that_tactic(tactic, calls, hopper):
    run("deepgemm", *layer("fp8_block", tactic=tactic))
    assert sum(call.path.startswith("vllm.") for call in hopper.calls) == calls
    if has_source("vllm"):
        assert len(compare_with_source(hopper)) == calls


@pytest.mark.parametrize("rows", ["masked", "contiguous"])
@pytest.mark.parametrize(
    ("scheme", "tactic", "scale_layout"),
    [
        ("bf16", "default", None),
        *(("fp8_block", tactic, layout) for tactic in ("default", "vllm") for layout in (None, "columns")),
        ("fp8_block", "default", "rows"),
    ],
)
def test_deepgemm_runs_grouped_rows_among_padding(scheme, tactic, scale_layout, rows, hopper):
    tensors, params = layer(scheme, tactic=tactic, limit=3.0)
    for key in ("w13_scale", "w2_scale") if scheme != "bf16" else ():
        tensors[key] /= 256
    case, places = grouped((tensors, params), rows, scale_layout)
    out, expected = output_of("deepgemm", *case), plain_first_routes(tensors, params)
    assert out.shape == case[0].get("x", case[0].get("x_q")).shape
    assert (out.flatten(0, -2)[places] - expected).norm() < (
        0.02 if scheme == "bf16" else 0.1
    ) * expected.norm()


def test_deepgemm_makes_a_bf16_layer_between_vllms_kernels(hopper):
    tensors, params = layer("bf16", tactic="vllm")
    out, expected = output_of("deepgemm", tensors, params), plain_layer(tensors, params)
    assert (out - expected).norm() < 0.02 * expected.norm()
    assert hopper.one("apply_moe_activation")
    compare_with_source(hopper)


def test_deepgemm_gets_contiguous_codes_and_scales_as_they_are_given(hopper):
    (tensors, params), _ = grouped(layer("fp8_block"), "contiguous", "columns")
    output_of("deepgemm", tensors, params)
    codes, scales = hopper.all("m_grouped_fp8_gemm_nt_contiguous")[0].args[0]
    assert (codes.data_ptr(), scales.data_ptr()) == (
        tensors["x_q"].data_ptr(),
        tensors["x_q_scale"].data_ptr(),
    )
    assert scales.stride() == (1, len(codes))


@pytest.mark.parametrize(
    ("options", "reason"), [({"alignment": 64}, "multiple of 128"), ({"scale_layout": "packed"}, "Blackwell")]
)
def test_deepgemm_refuses_rows_that_it_cannot_read(options, reason, hopper):
    (tensors, params), _ = grouped(layer("fp8_block"), "contiguous", "columns")
    with pytest.raises(NotImplementedError, match=reason):
        output_of("deepgemm", tensors, params | options)


def test_deepgemm_takes_vllms_copy_if_there_is_no_other(hopper, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    kernel = _by_name.__getattr__("deepgemm")
    kernel(*layer("bf16", tactic="default"))
    assert {call.path.rpartition(".")[0] for call in hopper.calls} == {"vllm.third_party.deep_gemm"}


def test_deepgemms_vllm_tactic_says_when_vllm_is_absent(hopper, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    run("deepgemm", *layer("fp8_block"))
    with pytest.raises(NotImplementedError, match="vllm is not installed"):
        run("deepgemm", *layer("fp8_block", tactic="vllm"))


def test_liger_gets_int32_ids_and_a_fused_shared_expert_last(libraries):
    tensors = run("liger", *layer("bf16", shared_fused=True))
    x, w13, w2, ids, weights = libraries.one("LigerFusedMoEFunction.apply").args
    assert x is tensors["x"]
    assert (w13.shape, w2.shape) == ((E + 1, 2 * W, H), (E + 1, H, W))
    assert (ids.dtype, weights.dtype) == (I32, F32)
    assert torch.equal(ids[:, :K], tensors["topk_ids"].int())
    assert (ids[:, K] == E).all() and (weights[:, K] == 1).all()
    compare_with_source(libraries)


def test_liger_is_not_called_without_tokens(libraries):
    tensors, params = layer("bf16")
    tensors |= {key: tensors[key][:0] for key in INPUTS if key in tensors}
    assert output_of("liger", tensors, params).shape == (0, H)
    assert not libraries.calls


def test_matmul_ogs_fuses_only_the_swiglu_that_it_has(hopper):
    run("matmul-ogs", *layer("bf16"))
    run("matmul-ogs", *layer("bf16", **GPT_OSS))
    plain, _, gpt_oss, _ = (call.kwargs.get("fused_activation") for call in hopper.all("matmul_ogs"))
    assert (plain, gpt_oss) == (None, (1.702, 7.0))


def test_humming_declares_16_bit_adds_only_with_stream_k(hopper):
    profile = declaration_of(_by_name.humming).profile
    tensors, params = layer("int4_a16", tactic="default")
    assert profile(tensors, params) == {
        "name": "humming-stream-k",
        "gemm1": {
            "splits": H // 128,
            "narrow_splits": True,
            "split_order": "descending",
            "stream_k": f"m={fake_grouped_gemms.HUMMING_BLOCK}/n=128/k=128"
            "/blocks=132/raster=1/short_wave=13/least=2/multiple=1",
        },
    }
    assert profile(tensors, {**params, "tactic": "batch-invariant"}) is None


def test_humming_refuses_a_bias_that_it_would_round(hopper):
    tensors, params = layer("mxfp4_a16", bias=True)
    tensors["b2"] += 2**-12
    with pytest.raises(NotImplementedError, match="cannot hold"):
        run("humming", tensors, params)
