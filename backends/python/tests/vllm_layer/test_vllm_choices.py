"""What the real vLLM picks and refuses on an H100 without FlashInfer, and what the adapter declares of it."""

import pytest
import torch
from layer_cases import DEEPSEEK, GPT_OSS, SOFTMAX, layer
from real_vllm import DECLARED, loaded

from moecheck.adapters.vllm_layer import tactics
from moecheck.adapters.vllm_layer.building import build_without_weights
from moecheck.adapters.vllm_layer.layer import experts_of
from moecheck.adapters.vllm_layer.spec import spec_of

W4A8 = {"group_size": 128, "intermediate": 256}


def picked(case, tactic):
    DECLARED.accept(case[0], {**case[1], "tactic": tactic})
    return build_without_weights(spec_of(*case), tactics.named(tactic))


def profile(case, tactic):
    return DECLARED.profile(case[0], {**case[1], "tactic": tactic})


@pytest.mark.parametrize(
    ("scheme", "options", "tactic", "experts"),
    [
        ("bf16", {}, "auto", "TritonExperts"),
        ("bf16", {}, "batched_triton", "BatchedTritonExperts"),
        ("fp8_block", {}, "auto", "TritonExperts"),
        ("fp8_block", {"second_rank": True}, "auto", "TritonOrDeepGemmExperts"),
        ("fp8_block", {}, "batched_deep_gemm", "BatchedDeepGemmExperts"),
        ("fp8_channel", {}, "auto", "TritonOrCutlassExperts"),
        ("fp8_channel", {}, "batched_cutlass", "CutlassBatchedExpertsFp8"),
        ("int4_a16", {}, "auto", "HummingIndexedExperts"),
        ("int4_a16", {"second_rank": True}, "auto", "HummingGroupedExperts"),
        ("int4_a16", {}, "triton", "TritonWNA16Experts"),
        ("int4_a16", {}, "emulation", "Int4EmulationTritonExperts"),
        ("mxfp4_a16", {}, "auto", "HummingIndexedExperts"),
        ("mxfp4_a16", {}, "triton_unfused", "UnfusedOAITritonExperts"),
        ("mxfp4_a16", {}, "batched_marlin", "BatchedMarlinExperts"),
        ("mxfp4_a16", {}, "batched_humming", "BatchedHummingGroupedExperts"),
        ("mxfp4_a16", GPT_OSS, "auto", "OAITritonExperts"),
        ("mxfp4_a16", {**GPT_OSS, "routing": SOFTMAX}, "auto", "OAITritonMxfp4ExpertsMonolithic"),
        ("nvfp4", {}, "marlin", "MarlinExperts"),
        ("nvfp4_a16", {}, "auto", "HummingIndexedExperts"),
        ("nvfp4_token", {}, "auto", "Nvfp4QuantizationEmulationTritonExperts"),
        ("int8_a16", {}, "marlin", "MarlinExperts"),
        ("int8_group_a16", {"group_size": 128}, "triton", "TritonWNA16Experts"),
        ("int4_a8", W4A8, "auto", "CutlassExpertsW4A8Fp8"),
        ("fp8_block", {"group_size": 64}, "auto", "TritonExperts"),
    ],
)
def test_a_tactic_reaches_its_class(scheme, options, tactic, experts):
    method = picked(layer(scheme, **options), tactic).routed_experts.quant_method
    assert method.experts_cls.__name__ == experts


@pytest.mark.parametrize(
    ("routing", "router"),
    [
        (SOFTMAX, "FusedTopKRouter"),
        (DEEPSEEK, "GroupedTopKRouter"),
        ({**SOFTMAX, "scale": 2.0}, "GroupedTopKRouter"),
        ({**SOFTMAX, "score": "sqrt_softplus", "scale": 1.5}, "FusedTopKBiasRouter"),
    ],
)
def test_a_router_is_vllms_own_and_gets_its_scale(routing, router):
    built = picked(layer("bf16", routing=routing), "auto").router
    assert (type(built).__name__, getattr(built, "routed_scaling_factor", 1)) == (router, routing["scale"])


def test_the_tactics_are_those_that_vllm_takes():
    assert DECLARED.tactics(*layer("bf16")) == ["auto", "triton", "batched_triton"]
    plain = ["auto", "triton", "deep_gemm", "marlin", "humming"]
    batched = ["batched_triton", "batched_deep_gemm", "batched_humming"]
    assert DECLARED.tactics(*layer("fp8_block")) == plain + batched


def test_a_batch_too_large_for_blocks_gets_no_batched_tactic():
    tensors, params = layer("bf16")
    x = torch.empty(1 << 20, params["hidden"], device="meta")
    assert DECLARED.tactics({**tensors, "x": x}, params) == ["auto", "triton"]


def test_a_plug_ins_back_end_is_a_tactic(monkeypatch):
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.platforms import current_platform

    backends = {"vendor": type("VendorExperts", (TritonExperts,), {})}
    monkeypatch.setattr(type(current_platform), "get_moe_backends", classmethod(lambda cls: backends))
    monkeypatch.setattr(tactics, "_all", tactics._all.__wrapped__)
    case = layer("fp8_block", capacity=77)  # a layer that no other test asks about
    assert "vendor" in DECLARED.tactics(*case)
    assert type(experts_of(loaded(case, "vendor").runner)) is backends["vendor"]


@pytest.mark.parametrize(
    ("scheme", "options", "tactic", "reason"),
    [
        ("bf16", {}, "marlin", "fell back to TritonExperts"),
        ("bf16", {}, "humming", "fell back to TritonExperts"),
        ("bf16", {}, "cutlass", "not supported for unquantized MoE"),
        ("bf16", {}, "tritton", "no MoE back end tritton"),
        ("bf16", {"weight_on": "input"}, "auto", "only with top_k=1"),
        ("bf16", {"unsummed": True}, "auto", "does not take unsummed"),
        ("fp8_block", {}, "cutlass", "disabled for this configuration"),
        ("fp8_block", {"bias": True}, "deep_gemm", "does not support expert bias"),
        ("int4_a16", {}, "batched_marlin", "batched_experts.* activation format"),
        ("mxfp4_a16", {}, "triton", "SILU activation"),
        ("mxfp4_a16", {"dtype": "fp16"}, "auto", "does not take torch.float16"),
        ("int4_a8", {"group_size": 128}, "auto", "must be divisible by 256"),
        ("bf16", {"zero_experts": 2, "second_rank": True}, "auto", "after the sum over ranks"),
        ("nvfp4", {}, "flashinfer_trtllm", "does not support current device"),
    ],
)
def test_a_refusal_has_its_reason(scheme, options, tactic, reason):
    with pytest.raises(NotImplementedError, match=reason):
        picked(layer(scheme, **options), tactic)


def test_a_refusal_is_asked_of_vllm_once(monkeypatch):
    case = layer("int8")
    offered = DECLARED.tactics(*case)
    monkeypatch.setattr(tactics, "build_without_weights", None)
    assert DECLARED.tactics({**case[0], "x": case[0]["x"][:1]}, case[1]) == offered


WIDE = {"x_quant": "none", "act_quant": "none"}


def declared_steps(case, tactic):
    fields = profile(case, tactic) or {}
    return {key: value for key, value in fields.items() if key not in ("name", "gemm1", "gemm2")}


@pytest.mark.parametrize(
    ("scheme", "tactic", "steps"),
    [
        ("fp8_block", "triton", {}),
        ("fp8_block", "deep_gemm", {"w_quant": "deepgemm_ue8m0"}),
        ("fp8_block", "batched_deep_gemm", {"w_quant": "deepgemm_ue8m0"}),
        ("fp8_block", "marlin", {**WIDE, "scale_dtype": "layer"}),
        ("fp8_block", "humming", {**WIDE, "scale_dtype": "layer"}),
        ("nvfp4", "marlin", WIDE),
        ("mxfp4_a8", "marlin", {}),
        ("int4_a16", "marlin", {}),
    ],
)
def test_the_loaders_steps_are_declared(scheme, tactic, steps):
    assert declared_steps(layer(scheme), tactic) == steps


@pytest.mark.parametrize(
    ("scheme", "options", "tactic", "steps"),
    [
        ("int4_a8", {**W4A8, "activation": "gelu"}, "cutlass", {"w_quant": "fp8_table"}),
        ("int8_a16", {}, "marlin", {"scale_dtype": "layer"}),
        ("fp8_block_a16", {}, "marlin", {"scale_dtype": "layer"}),
        ("mxfp4_fp8_block", {}, "marlin", WIDE),
    ],
)
def test_so_are_those_of_the_opt_in_schemes(scheme, options, tactic, steps):
    assert declared_steps(layer(scheme, **options), tactic) == steps


@pytest.mark.parametrize(
    ("scheme", "options", "activations", "group"),
    [("int4_int8", {"group_size": 128}, "int8", 0), ("mxfp4_fp8_block", {}, "float8e4m3", 128)],
)
def test_humming_quantizes_the_activations_as_the_scheme_says(scheme, options, activations, group):
    config = experts_of(loaded(layer(scheme, **options), "humming").runner).humming_configs["w2"]
    assert (str(config.a_dtype), config.input_scale_group_size) == (activations, group)


@pytest.mark.parametrize(
    ("scheme", "options", "tactic", "reason"),
    [
        ("fp8_block_a16", {}, "triton", "float8_e4m3fn activations, which is another scheme"),
        ("int4_int8", {"group_size": 128}, "marlin", "leaves the activations wide"),
    ],
)
def test_a_back_end_with_other_activations_is_refused(scheme, options, tactic, reason):
    with pytest.raises(NotImplementedError, match=reason):
        profile(layer(scheme, **options), tactic)


def test_hummings_stream_k_is_declared_from_the_row_in_use():
    case = layer("int4_a16")
    experts, declared = experts_of(loaded(case, "humming").runner), profile(case, "humming")["gemm1"]
    routes = case[0]["topk_ids"].numel()
    m, n, k = next(row["block_shape"] for low, high, row in experts.w13_tuning_config if low < routes <= high)
    assert declared["narrow_splits"]
    assert declared["splits"] == case[1]["hidden"] // k > 1
    assert declared["stream_k"].startswith(f"m={m}/n={n}/k={k}/")


def test_without_e8m0_deepgemm_keeps_the_weights_and_its_fallback_is_reported(monkeypatch):
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.prepare_finalize import no_dp_ep
    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

    from moecheck._reports import noting_implementations

    monkeypatch.setattr(TritonExperts, "apply", lambda *args, **kwargs: None)
    monkeypatch.setattr(no_dp_ep, "moe_kernel_quantize_input", lambda x, *args, **kwargs: (x, None))
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")
    is_deep_gemm_e8m0_used.cache_clear()
    case, noted = layer("fp8_block", second_rank=True, capacity=78), []
    try:
        assert profile(case, "deep_gemm") is None
        with noting_implementations(noted):
            for tactic in ("deep_gemm", "auto"):
                loaded(case, tactic)(*case)
    finally:
        is_deep_gemm_e8m0_used.cache_clear()
    assert [(call.name, call.fell_back) for call in noted] == [
        ("TritonExperts", True),
        ("TritonExperts", False),
    ]
