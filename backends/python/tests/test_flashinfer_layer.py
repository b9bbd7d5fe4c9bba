"""`flashinfer-layer` on the real FlashInfer, without a GPU: all of its Python runs, and no kernel."""

import dataclasses
import importlib.util
import os
from unittest import mock

import pytest
import torch
from cuda_on_cpu import cuda_on_cpu
from layer_cases import DEEPSEEK, GPT_OSS, INPUTS, E, H, K, T, layer, plain_layer

from moecheck._declaration import declaration_of
from moecheck._reports import noting_implementations, watching_compilation
from moecheck._worker.allocations import Allocations
from moecheck.adapters import _flashinfer, flashinfer_layer
from moecheck.adapters.flashinfer_layer import loading, rehearsal
from moecheck.tensors import dequantized

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("flashinfer"), reason="needs flashinfer-python")

DECLARED = declaration_of(flashinfer_layer.moe)
TILE = "bf16.16.32.8.2.1.0.0.0.4.4.1"


def colonels_in_torch(tactic, kind, x, w1, w2, routing, weights, out, **scales):
    """Reads Colonels' own layout, in which gate and up alternate in eights, and their scales in ones."""
    if scales["x_scale"] is not None:
        x = x.float() * scales["x_scale"].repeat_interleave(128, 1)
    out.zero_()
    for token, slot in (routing[0] >= 0).nonzero().tolist():
        expert = routing[0][token, slot]
        first = w1[expert].float().unflatten(0, (-1, 2, 8)).transpose(0, 1).flatten(1, 2)
        second = w2[expert].float()
        if scales["w1_scale"] is not None:
            first = first * in_blocks(scales["w1_scale"][expert].unflatten(0, (-1, 2)).transpose(0, 1))
            second = second * in_blocks(scales["w2_scale"][expert])
        gate, up = first @ x[token].float()
        out[token] += weights[token, slot] * (second @ (torch.nn.functional.silu(gate) * up))
    return True


def in_blocks(scales):
    return scales.repeat_interleave(128, -1).repeat_interleave(128, -2)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    settings = {"FLASHINFER_CUDA_ARCH_LIST": "9.0a", "FLASHINFER_NO_DOWNLOAD": "1"}
    settings["FLASHINFER_WORKSPACE_BASE"] = str(tmp_path_factory.mktemp("flashinfer"))
    with mock.patch.dict(os.environ, settings):
        yield importlib.import_module("flashinfer.fused_moe")


@pytest.fixture
def capability():
    return (9, 0)


@pytest.fixture(autouse=True)
def launches(library, capability, monkeypatch):
    """The packed inputs of each launch. Only Colonels computes anything."""
    from flashinfer import utils
    from flashinfer.fused_moe import core, runners
    from flashinfer.fused_moe.backends.colonels import runtime
    from flashinfer.fused_moe.backends.frost_low_latency import runner as frost

    seen = []

    def forward(runner, inputs, tactic=-1, **_):
        seen.append(inputs)
        return torch.zeros(T, H, dtype=torch.bfloat16)

    monkeypatch.setattr(runtime, "launch", colonels_in_torch)
    monkeypatch.setattr(runtime, "precompile_kernels", lambda *_: None)
    monkeypatch.setattr(runtime.Workspace, "sort", lambda _, ids, *__: (ids, None, None))
    monkeypatch.setattr(core, "get_cutlass_fused_moe_module", mock.MagicMock())
    monkeypatch.setattr(core, "get_trtllm_moe_sm100_module", mock.MagicMock())
    monkeypatch.setattr(core, "cutlass_fused_moe_workspace_size", lambda *_, **__: 64)
    monkeypatch.setattr(frost, "version", lambda _: "4.8.0")
    monkeypatch.setattr("flashinfer.jit.cpp_ext.is_cuda_version_at_least", lambda _: True)
    monkeypatch.setattr("flashinfer.cutile.is_cuda_tile_available", lambda: False)
    monkeypatch.setattr("flashinfer.fused_moe.smallt_sm90._load_module", lambda: None)
    for runner in (
        runners._CutlassRunnerBase,
        runners.SpecializedFp8BlockSmallTRunner,
        frost.FrostLowLatencyRunner,
    ):
        monkeypatch.setattr(runner, "forward", forward)
    monkeypatch.setenv("MOECHECK_FLASHINFER_TILES", "0")
    monkeypatch.setattr(rehearsal, "_profiles", {})
    utils.get_compute_capability.cache_clear()
    utils.get_device_properties.cache_clear()
    with cuda_on_cpu(capability):
        yield seen


def case(scheme, tactic="", **options):
    tensors, params = layer(scheme, tactic=tactic, **options)
    tensors.pop("w13_zero", None), tensors.pop("w2_zero", None)
    if "topk_ids" in tensors:
        tensors["topk_ids"] = torch.rand(T, E).argsort()[:, :K].contiguous()
    return tensors, params


def shapes(tensors):
    return {name: tensor.to("meta") for name, tensor in tensors.items()}


def offered(scheme, **options):
    tensors, params = case(scheme, **options)
    return DECLARED.tactics(shapes(tensors), params)


def prepared(tensors, params):
    DECLARED.accept(shapes(tensors), params)
    weights = DECLARED.prepare({name: t.clone() for name, t in tensors.items() if name not in INPUTS}, params)
    return weights | {name: t for name, t in tensors.items() if name in INPUTS}


def run(tensors, params):
    ready, ran = prepared(tensors, params), []
    with noting_implementations(ran):
        out = flashinfer_layer.moe(ready, params)
    return out, [(each.name, each.config) for each in ran]


def test_tactics_depend_on_the_case():
    assert offered("bf16") == ["auto", "ColonelsBf16", "FrostLowLatency", "CutlassBf16"]
    assert offered("bf16", **GPT_OSS) == ["auto", "FrostLowLatency", "CutlassBf16"]
    assert offered("bf16", second_rank=True) == ["auto", "ColonelsBf16"]
    assert offered("int4_a16") == ["auto", "FrostLowLatency"]
    assert offered("nvfp4") == ["auto", "FrostLowLatency-a16"]


def test_a_batch_that_is_too_large_for_a_back_end_leaves_it_out():
    tensors, params = case("bf16")
    tensors |= {name: torch.cat((tensors[name], tensors[name])) for name in INPUTS if name in tensors}
    assert DECLARED.tactics(shapes(tensors), params) == ["auto", "ColonelsBf16", "CutlassBf16"]


@pytest.mark.parametrize("capability", [(10, 0)])
def test_tactics_depend_on_the_device():
    assert {"TrtllmBf16", "CutlassBf16"} <= set(offered("bf16")) - {"ColonelsBf16"}
    assert "CutlassBf16" not in offered("bf16", routing=DEEPSEEK)
    tensors, params = case("fp8_block", "TrtllmFp8Block")
    assert DECLARED.profile(shapes(tensors), params) == {"gemm1_quant": "fp8_block"}


def test_a_new_back_end_appears_by_itself(library, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class VendorConfig(library.CutlassBf16Config):
        pass

    class VendorRunner(library.layer._BACKEND_RUNNERS[library.CutlassBf16Config]):
        backend_key = "vendor"

    monkeypatch.setitem(library.layer._BACKEND_RUNNERS, VendorConfig, VendorRunner)
    assert offered("bf16")[-1] == "Vendor"
    assert run(*case("bf16", "Vendor"))[1] == [("VendorRunner", None)]


def test_a_sample_of_tiles_is_offered_and_any_can_be_named(monkeypatch):
    def tiles(count):
        monkeypatch.setenv("MOECHECK_FLASHINFER_TILES", count)
        return [name for name in offered("bf16", second_rank=True) if ":" in name]

    with mock.patch("flashinfer.fused_moe.backends.colonels.runtime.precompile_kernels") as compiler:
        every, sample = tiles("all"), tiles("2")
    assert not compiler.called
    assert len(every) > 100 and len(sample) == 2 and set(sample) < set(every)
    assert sample == tiles("2")
    assert f"ColonelsBf16:{TILE}" in every
    assert run(*case("bf16", f"ColonelsBf16:{TILE}"))[1] == [("ColonelsRunnerBF16", TILE)]
    with pytest.raises(ValueError, match="a number or all"):
        tiles("few")


def test_every_pair_of_two_gemms_tiles_can_be_named(library):
    inner = library.core.get_cutlass_fused_moe_module().MoERunner()
    inner.get_valid_tactics = lambda *_: {1: [0, 1, 2], 2: [3, 4, 5]}[inner.gemm_idx_for_tuning]
    assert run(*case("bf16", "CutlassBf16:2.5"))[1] == [("CutlassBf16Runner", "2.5")]
    with pytest.raises(NotImplementedError, match="no valid tile for this case; it has 9"):
        run(*case("bf16", "CutlassBf16:5.2"))


def test_auto_tunes_and_names_the_winner(library, monkeypatch):
    def choose_one(tuner, custom_op, runners, **_):
        return runners[0], (1, 4) if tuner.is_tuning_mode else -1

    monkeypatch.setattr("flashinfer.autotuner.AutoTuner.choose_one", choose_one)
    assert run(*case("bf16", "auto"))[1] == [("CutlassBf16Runner", "1.4")]
    assert run(*case("bf16", "CutlassBf16"))[1] == [("CutlassBf16Runner", None)]


@pytest.mark.parametrize("scheme", ["bf16", "fp8_block"])
@pytest.mark.parametrize("options", [{}, {"shared_fused": True}, {"shared_fused": True, "second_rank": True}])
def test_the_calls_make_the_layer(scheme, options):
    tensors, params = case(scheme, "ColonelsBf16" if scheme == "bf16" else "ColonelsFp8Block", **options)
    tensors["topk_ids"][0, 0] = -1
    if "expert_map" in tensors:
        tensors["expert_map"] = torch.tensor([-1, 0, -1, 1, -1, 2, -1, 3], dtype=torch.int32)
    (out, _), expected = run(tensors, params), plain_layer(tensors, params)
    # This looks for misplaced rows and scales. Judging the arithmetic takes the real kernels.
    assert (out - expected).norm() < (0.01 if scheme == "bf16" else 0.06) * expected.norm()


def up_first(tensor):
    return torch.cat(tensor.chunk(2, dim=1)[::-1], dim=1)


def test_block_fp8_reaches_a_back_end_that_would_quantize_it_anew(launches):
    tensors, params = case("fp8_block", "CutlassFp8Block")
    run(tensors, params)
    _, x, _, _, w1, w2, w1_scale, w2_scale = launches[-1]
    assert x is tensors["x"]
    assert torch.equal(w1.view(torch.uint8), up_first(tensors["w13"]))
    assert torch.equal(w2.view(torch.uint8), tensors["w2"])
    assert torch.equal(w1_scale, up_first(tensors["w13_scale"])) and torch.equal(
        w2_scale, tensors["w2_scale"]
    )


def test_a_quantizer_that_is_not_reached_is_a_refusal(library, monkeypatch):
    monkeypatch.setattr(library.CutlassFp8BlockConfig, "prepare_weights", staticmethod(lambda w1, w2: {}))
    with pytest.raises(NotImplementedError, match="takes no weights that are quantized already"):
        run(*case("fp8_block", "CutlassFp8Block"))


def test_the_library_folds_static_scales(launches):
    tensors, params = case("fp8_tensor", "CutlassFp8PerTensor", static=True)
    run(tensors, params)
    _, x, _, _, w1, _, first, act_multiplier, second, *_ = launches[-1]
    assert torch.equal(x.float(), (tensors["x"].float() * 4).to(torch.float8_e4m3fn).float())
    assert torch.equal(w1.view(torch.uint8), up_first(tensors["w13"]))
    assert torch.allclose(first, tensors["w13_scale"] / 4, rtol=3e-7, atol=0) and act_multiplier == 1 / 8
    assert torch.allclose(second, tensors["w2_scale"] * 8, rtol=3e-7, atol=0)


def test_int4_codes_become_signed(launches):
    tensors, params = case("int4_a16", "FrostLowLatency")
    run(tensors, params)
    codes, scales = launches[-1][1:3]
    low = (codes << 4).view(torch.int8) >> 4
    assert torch.equal(
        low * scales.float().repeat_interleave(16, 2), up_first(dequantized(tensors, params, "w13"))[..., ::2]
    )


def test_mxfp4_keeps_its_values_through_the_librarys_quantizer(library):
    tensors, params = case("mxfp4_a16")
    tensors["w2_scale"] += 60
    tensors["w13_scale"] += 60
    tensors["w2"][:, ::2] &= 0xBB  # blocks that do not use the largest codes get another scale
    codes, scales = library.prepare._quantize_mxfp4_linear(
        loading._in_bf16(tensors, params)["w2"].flatten(0, 1)
    )
    assert not torch.equal(scales, tensors["w2_scale"].flatten(0, 1))
    again = dequantized({"w2": codes, "w2_scale": scales}, params, "w2")
    assert torch.equal(again, dequantized(tensors, params, "w2").flatten(0, 1))


def test_unquantized_activations_are_declared():
    tensors, params = case("nvfp4", "FrostLowLatency-a16")
    assert DECLARED.profile(shapes(tensors), params) == {"x_quant": "none", "act_quant": "none"}
    assert run(tensors, params)[1] == [("FrostLowLatencyRunner", None)]


@pytest.mark.parametrize(
    ("tile", "splits"),
    [("", 4), (":bf16.16.64.8.1.1.0.0.0.4.4.1", 2), (":bf16_gemv.64.32.2.4.1.0.0.0.4.4.1", 32)],
)
def test_colonels_declares_its_16_bit_adds(tile, splits):
    tensors, params = case("bf16", f"ColonelsBf16{tile}")
    assert DECLARED.profile(*case("bf16", "ColonelsBf16")) is None
    tensors |= {"w13": tensors["w13"].repeat(1, 4, 1), "w2": tensors["w2"].repeat(1, 1, 4)}
    declared = DECLARED.profile(shapes(tensors), {**params, "intermediate": 512})
    assert declared == {"gemm2": {"splits": splits, "narrow_splits": True}}


def test_routes_are_weighted_but_not_summed(library, monkeypatch):
    tensors, params = case("bf16", "FrostLowLatency", unsummed=True)
    rows, row_of = torch.randn(T * K, H).bfloat16(), torch.arange(T * K).flip(0)
    row_of[3] = -1
    runner = library.layer._BACKEND_RUNNERS[library.FrostLowLatencyConfig]
    monkeypatch.setattr(runner, "forward", lambda _, inputs, **__: [rows, inputs[2], row_of])
    out, _ = run(tensors, params)
    assert out.shape == (T, K, H) and not out[1, 1].any()
    assert torch.equal(out[0, 1], rows[-2] * tensors["topk_weights"][0, 1].bfloat16())


def test_a_kept_workspace_is_poisoned_in_checked_calls_only():
    tensors, params = case("bf16", "CutlassBf16")
    ready = prepared(tensors, params)
    flashinfer_layer.moe(ready, params)
    workspace = ready["layer"]._layer.runners[0]._workspace.fill_(1)
    flashinfer_layer.moe(ready, params)
    assert (workspace == 1).all()
    with Allocations().guarding(0xFE):
        flashinfer_layer.moe(ready, params)
    assert (workspace == 0xFE).all()


def test_compilation_is_announced(library, monkeypatch):
    from flashinfer.jit import core

    _flashinfer.watch_compilers.cache_clear()
    for owner, name in ((core.JitSpec, "build_and_load"), (core.JitSpecNvcc, "build")):
        monkeypatch.setattr(owner, name, lambda _: None)
    _flashinfer.watch_compilers()
    heard = []
    with watching_compilation(heard.append):
        core.JitSpecNvcc("moe_utils", [], None, None, None, None).build()
    assert heard == ["FlashInfer's moe_utils", None]


@pytest.mark.parametrize(
    ("scheme", "tactic", "options", "reason"),
    [
        ("bf16", "Nonesuch", {}, "not in this FlashInfer; it has ColonelsBf16, "),
        ("bf16", "ColonelsBf16:bf16.1", {}, "not among its"),
        ("bf16", "TrtllmBf16", {}, "not for this device"),
        ("bf16", "CutlassBf16", {"second_rank": True}, "does not support expert parallelism"),
        ("bf16", "CutlassBf16", {"routing": DEEPSEEK}, "use route=given"),
        ("bf16", "CutlassBf16", {"bias": True}, "does not take expert_bias"),
        ("bf16", "CutlassBf16", {"capacity": 4}, "exceeds tune_max_num_tokens"),
        ("bf16", "ColonelsBf16", {"activation": "gelu"}, "does not support GeGLU"),
        ("bf16", "ColonelsBf16", {"activation": "relu2", "gated": False, "limit": 2.0}, r"relu2\+limit"),
        ("bf16", "FrostLowLatency:ffma.3.3", {}, "it has 16, such as ffma.1.1"),
        ("fp8_tensor", "CutlassFp8PerTensor", {}, "needs scales=static"),
        ("int4_a16", "auto", {}, "no default back end"),
        ("int8", "auto", {}, "the scheme int8"),
    ],
)
def test_refusals(scheme, tactic, options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        run(*case(scheme, tactic, **options))


def test_an_empty_slot_reaches_only_back_ends_that_define_it():
    tensors, params = case("bf16", "CutlassBf16")
    tensors["topk_ids"][0, 0] = -1
    with pytest.raises(NotImplementedError, match="defines nothing for a slot without an expert"):
        run(tensors, params)


def test_an_error_from_outside_the_library_is_no_refusal(library, monkeypatch):
    monkeypatch.setattr(library.CutlassBf16Config, "prepare_weights", staticmethod(lambda w1, w2: int("?")))
    with pytest.raises(ValueError, match="invalid literal"):
        run(*case("bf16", "CutlassBf16"))
