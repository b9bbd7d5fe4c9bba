"""What the adapters hand to libraries that need a GPU, seen through stand-ins.

With MOECHECK_LIBRARY_SOURCES, a list of wheels or of folders that hold the packages, every name and call is
also compared with the libraries' source.
"""

import sys
from types import SimpleNamespace

import fake_grouped_gemms
import pytest
import torch
from fake_libraries import PACKAGES, Call, Fake, Libraries, compare_with_source, has_source, member
from layer_cases import DEEPSEEK, GPT_OSS, INPUTS, SOFTMAX, E, H, K, T, W, layer

import moecheck
from moecheck._declaration import declaration_of
from moecheck._dtypes import as_bytes
from moecheck.adapters import _by_name, _sglang, megamoe, sglang_layer
from moecheck.tensors import dequantized

E4M3, U8, F32, I32, BF16 = torch.float8_e4m3fn, torch.uint8, torch.float32, torch.int32, torch.bfloat16
KUNLUN_METHOD = "KunlunCompressedTensorsW8A8Int8MoEMethod"


def shuffle_rows(matrix, tile):
    assert tile == 128
    return matrix.unflatten(0, (-1, 8, 4)).transpose(1, 2).flatten(0, 2)


def swizzle(scales):
    return scales.reshape(-1, 4, 32, scales.shape[-1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def routed(x, logits, *_, **__):
    return torch.rand(len(x), K), torch.zeros(len(x), K, dtype=I32)


def aligned_fp8(module, swap_w13_halves):
    for name in ("output1_scales_scalar", "output1_scales_gate_scalar", "output2_scales_scalar"):
        setattr(module, name, torch.ones(E))


def aligned_fp4(module):
    module.g1_scale_c, module.intermediate_size_per_partition = torch.ones(E), W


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
    **dict.fromkeys(("grouped_topk", "fused_topk_bias"), routed),
    "fused_topk": lambda x, logits, *args, **_: (*routed(x, logits), None)[: 2 if args else 3],
    "select_experts": lambda *args: (*routed(*args), None),
    "MoeRunnerConfig": SimpleNamespace,
    "should_moe_wna16_use_cuda": lambda routes, *_: routes <= T * K,
    "try_get_optimal_moe_config": lambda *_: {"BLOCK_SIZE_M": 16},
    "get_moe_wna16_block_config": lambda **_: {"BLOCK_SIZE_K": 64},
    "align_fp8_moe_weights_for_flashinfer_trtllm": aligned_fp8,
    "align_fp4_moe_weights_for_flashinfer_trtllm": aligned_fp4,
    **fake_grouped_gemms.BEHAVIOURS,
}


@pytest.fixture
def libraries(monkeypatch):
    properties = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    fakes = Libraries(dict(BEHAVIOURS))
    fakes.behaviours[f"class {KUNLUN_METHOD}"] = kunlun_method(fakes)
    monkeypatch.setattr(sys, "meta_path", [fakes, *sys.meta_path])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C._distributed_c10d, "_register_process_group", lambda *_: None)
    yield fakes
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]
    for module in (_sglang, sglang_layer, megamoe):
        for function in vars(module).values():
            getattr(function, "cache_clear", lambda: None)()


@pytest.fixture
def hopper(libraries, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    return libraries


def output_of(name, tensors, params):
    kernel = getattr(_by_name, name)
    declared = declaration_of(kernel)
    for library in declared.requires:
        __import__(library)
    params = {"tactic": declared.tactics[0], **params}
    shapes = {key: tensor.to("meta") for key, tensor in tensors.items()}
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
    "vllm": (
        "fused_experts",
        [
            ("int4_a16", {}),
            ("fp8_block", {"limit": 10}),
            ("bf16", {"routing": {**SOFTMAX, "score": "sqrt_softplus"}}),
        ]
        + [("bf16", router) for router in ROUTERS],
    ),
    "sglang": ("fused_experts", [("int8", {}), *(("bf16", router) for router in ROUTERS)]),
    "flashinfer": (
        "trtllm_fp4_block_scale_routed_moe",
        [
            (s, {"limit": 7.0, **r})
            for s in ("bf16", "mxfp4_a8", "mxfp4_a16", *QUANTIZED)
            for r in ({}, *ROUTERS)
        ]
        + [("fp8_tensor", {"static": True, "limit": 7.0, **r}) for r in ({}, *ROUTERS)]
        + [(scheme, GPT_OSS) for scheme in ("bf16", *QUANTIZED)],
    ),
    "flashinfer-cutlass": (
        "cutlass_fused_moe",
        [
            ("bf16", {"bias": True, **GPT_OSS}),
            ("nvfp4", {"activation": "situ"}),
            ("mxfp4_a8", {"second_rank": True}),
        ],
    ),
    "sglang-trtllm": (
        "fused_experts_none_to_flashinfer_trtllm_routed",
        [(s, {"limit": 7.0, **r}) for s in ("bf16", *QUANTIZED) for r in ({}, *ROUTERS)]
        + [("fp8_tensor", {"static": True}), ("nvfp4", GPT_OSS), ("mxfp8", GPT_OSS)],
    ),
    "sglang-fp8": ("FusedMoE", [("fp8_tensor", {"static": True}), ("fp8_block", ROUTERS[1])]),
    "sglang-quark": ("QuarkConfig.from_config", [("mxfp4", {"shared_fused": True})]),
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
    libraries.behaviours["grouped_topk"] = lambda x, *_, **__: routed(x, None)
    for scheme, options in cases:
        run(name, *layer(scheme, **options))
    path = libraries.all(entry)[0].path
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
        ("vllm", "bf16", {"unsummed": True}, "does not take unsummed"),
        ("vllm", "bf16", {"activation": "gelu", "limit": 3.0}, r"activation gelu\+limit"),
        ("vllm", "fp8_block", {"fnuz": True}, "e4m3fn"),
        ("vllm", "bf16", {"experts": 992}, "at most 992"),
        ("sglang", "bf16", {"weight_on": "input"}, "weight_on=input"),
        ("sglang", "bf16", {"intermediate": 67}, "vectors of 8"),
        ("sglang-fp8", "fp8_block", {"intermediate": 192}, "whole blocks"),
        ("flashinfer", "bf16", {"bias": True}, "expert_bias"),
        ("flashinfer", "fp8_tensor", {}, "scales=static"),
        ("flashinfer-cutlass", "bf16", {"routing": SOFTMAX}, "use route=given"),
        ("aiter-megamoe", "mxfp4_a8", {"second_rank": True}, "does not take ep"),
        ("kunlun", "int8", {}, "use route=logits"),
        ("deepgemm", "bf16", {"hidden": 200}, "multiples of 64"),
        ("deepgemm", "fp8_block", {}, "only on Hopper"),
        ("deepgemm", "bf16", {"tactic": "vllm"}, "takes no bf16"),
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


def test_sglangs_mxfp8_is_refused_on_hopper(libraries, monkeypatch):
    run("sglang-fp8", *layer("mxfp8"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    with pytest.raises(NotImplementedError, match="needs SM100"):
        run("sglang-fp8", *layer("mxfp8"))


def test_vllm_declares_16_bit_adds_only_where_its_cuda_kernel_runs(libraries):
    profile = declaration_of(_by_name.vllm).profile
    tensors, params = layer("int4_a16")
    declared = profile(tensors, params)
    assert [declared["gemm1"], declared["gemm2"]] == [
        {"splits": depth // 64, "narrow_splits": True} for depth in (H, W)
    ]
    assert profile({**tensors, "x": torch.zeros(T + 1, H)}, params) is None
    assert profile(*layer("bf16")) is None


def test_an_unknown_tensor_is_refused(libraries):
    tensors, params = layer("bf16")
    with pytest.raises(NotImplementedError, match="does not take w13_offset"):
        run("vllm", {**tensors, "w13_offset": torch.zeros(1)}, params)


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


def test_megamoe_numbers_the_experts_of_all_ranks(libraries):
    tensors, params = layer("mxfp4_a8", shared_fused=True, second_rank=True, ranks=2, placement="linear")
    tensors["topk_ids"][:2] = torch.tensor([[3, 4], [-1, 7]])
    run("aiter-megamoe", tensors, params)
    passed = libraries.one("MegaMoEV2").kwargs
    assert [passed[key] for key in ("rank", "world_size", "experts", "topk")] == [1, 2, 10, 3]
    _, weights, ids = libraries.one("MegaMoEV2().forward").args
    assert (ids.dtype, ids[:2].tolist()) == (I32, [[3, 5, 9], [-1, 8, 9]])
    assert weights[:, K].tolist() == [1.0] * T


def test_vllm_megamoe_loads_its_experts_by_their_global_ids(libraries):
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


@pytest.mark.parametrize(("name", "scheme"), [("sglang-quark", "mxfp4"), ("vllm-megamoe", "mxfp4_a8")])
def test_layers_load_gate_and_up_apart(name, scheme, libraries):
    tensors = run(name, *layer(scheme))
    loaded = {call.args[2:]: call.args[1] for call in libraries.all("weight_loader")}
    assert len(loaded) == E * 6
    assert torch.equal(loaded["w13_weight", "w3", 7], tensors["w13"][7, W:])
    assert torch.equal(loaded["w13_weight_scale", "w1", 2], tensors["w13_scale"][2, :W])


def test_sglang_swaps_the_halves_exactly_once(libraries):
    per_tensor, mx = (
        run("sglang-trtllm", *layer("fp8_tensor", static=True)),
        run("sglang-trtllm", *layer("mxfp8")),
    )
    call = libraries.one("align_fp8_moe_weights_for_flashinfer_trtllm")
    assert call.kwargs["swap_w13_halves"] and torch.equal(call.args[0].w13_weight.view(U8), per_tensor["w13"])
    (module,) = libraries.one("align_mxfp8_moe_weights_for_flashinfer_trtllm").args
    assert torch.equal(module.w13_weight_scale_inv[:, :W], mx["w13_scale"][:, W:])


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


def plain_layer(tensors, params):
    """One route at a time, in float32, with activations that are not quantized."""
    out, limit = torch.zeros(T, H), params.get("limit", torch.inf)
    local = tensors.get("expert_map", torch.arange(E))
    for token, slot in ((tensors["topk_ids"] >= 0) & (local[tensors["topk_ids"]] >= 0)).nonzero():
        expert = int(local[tensors["topk_ids"][token, slot]])
        w13, w2 = (dequantized(tensors, params, name, expert) for name in ("w13", "w2"))
        b13, b2 = (tensors[name][expert] if name in tensors else 0 for name in ("b13", "b2"))
        gate, up = (w13 @ tensors["x"][token].float() + b13).chunk(2)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        h = gate * torch.sigmoid(params["alpha"] * gate) * (up + params["beta"])
        out[token] += tensors["topk_weights"][token, slot] * (w2 @ h + b2)
    return out


@pytest.mark.parametrize("options", [{}, {"second_rank": True}, GPT_OSS], ids=["plain", "ep", "gpt-oss"])
@pytest.mark.parametrize(
    ("name", "scheme", "tactic"),
    [*((*pair, "default") for pair in GROUPED_SCHEMES), ("deepgemm", "fp8_block", "vllm")],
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


@pytest.mark.parametrize(("tactic", "calls"), [("default", 0), ("vllm", 3)])
def test_deepgemm_calls_vllm_only_in_that_tactic(tactic, calls, hopper):
    run("deepgemm", *layer("fp8_block", tactic=tactic))
    assert sum(call.path.startswith("vllm.") for call in hopper.calls) == calls
    if has_source("vllm"):
        assert len(compare_with_source(hopper)) == calls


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
