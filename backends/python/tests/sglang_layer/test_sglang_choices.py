"""Which model, tactics, slots and declarations a case gets, and what counts as SGLang's refusal."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
from layer_cases import DEEPSEEK, GPT_OSS, layer

from moecheck._declaration import declaration_of
from moecheck.adapters import sglang_layer
from moecheck.adapters._options import require
from moecheck.adapters.sglang_layer import arithmetic, models, plan, refusals, routing
from moecheck.adapters.sglang_layer.spec import spec_of


@pytest.mark.parametrize(
    ("scheme", "options", "architecture"),
    [
        ("bf16", {}, "Qwen3MoeForCausalLM"),
        ("mxfp4_a16", GPT_OSS, "GptOssForCausalLM"),
        ("mxfp4_a8", {"limit": 10.0}, "DeepseekV4ForCausalLM"),
        ("fp8_block", {"routing": DEEPSEEK}, "DeepseekV3ForCausalLM"),
        ("fp8_block", {"experts": 256, "top_k": 8, "hidden": 7168}, "DeepseekV3ForCausalLM"),
        ("bf16", {"zero_experts": 4}, "LongcatFlashForCausalLM"),
        ("bf16", {"hidden": 4096}, "MixtralForCausalLM"),
    ],
)
def test_a_layer_is_taken_for_its_model(monkeypatch, scheme, options, architecture):
    monkeypatch.delenv(models.VARIABLE, raising=False)
    model = models.model_of(spec_of(*layer(scheme, **options)))
    assert models.config_of(model)["architectures"] == [architecture]


def test_the_users_model_wins_and_loses_its_quantization(monkeypatch, tmp_path):
    config = {"architectures": ["Mine"], "quantization_config": {}, "text_config": {"auto_map": {}, "a": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setitem(os.environ, models.VARIABLE, str(tmp_path))
    model = models.model_of(spec_of(*layer("mxfp4_a16", **GPT_OSS)))
    assert models.config_of(model) == {"architectures": ["Mine"], "text_config": {"a": 1}}


def test_tactics_are_the_librarys_runners_that_take_the_layer(monkeypatch):
    monkeypatch.setattr(plan, "runner_names", lambda: ["auto", "triton", "marlin", "from_a_plugin"])
    monkeypatch.setattr(plan, "plan_for", lambda _, name: require(name[0] in "aft", f"no {name}"))
    assert plan.tactics_for(None) == ["auto", "triton", "from_a_plugin"]
    monkeypatch.setattr(plan, "plan_for", lambda _, name: require(False, f"no {name}"))
    with pytest.raises(NotImplementedError, match="no auto"):
        plan.tactics_for(None)


@pytest.mark.parametrize("statement", ["raise NotImplementedError('never built')", "raise KeyError"])
def test_a_runner_that_crashes_is_still_a_tactic(monkeypatch, statement):
    def plan_for(_, name):
        if name == "marlin":
            raise error_from("torch._ops", statement)

    monkeypatch.setattr(plan, "runner_names", lambda: ["auto", "marlin"])
    monkeypatch.setattr(plan, "plan_for", plan_for)
    assert plan.tactics_for(None)[:2] == ["auto", "marlin"]


@pytest.mark.parametrize(
    ("kernel", "name", "scheme", "options", "tactic"),
    [
        (sglang_layer.triton_moe, "sglang", "int8", {}, "triton"),
        (sglang_layer.fp8_moe, "sglang-fp8", "fp8_block", {}, "auto"),
        (sglang_layer.quark_moe, "sglang-quark", "mxfp4", {}, "auto"),
        (sglang_layer.trtllm_moe, "sglang-trtllm", "bf16", {}, "flashinfer_trtllm_routed"),
        (sglang_layer.trtllm_moe, "sglang-trtllm", "bf16", {"routing": DEEPSEEK}, "flashinfer_trtllm"),
    ],
)
def test_the_old_names_select_a_runner(monkeypatch, kernel, name, scheme, options, tactic):
    monkeypatch.setattr(sglang_layer, "plan_for", lambda _, chosen: chosen)
    declared = declaration_of(kernel)
    assert (declared.name, list(declared.tactics)) == (name, ["default"])
    assert declared.accept(*layer(scheme, tactic="default", **options)) == tactic


@pytest.mark.parametrize(
    ("expert_map", "rank", "ranks"),
    [
        ([-1, 0, -1, 1, -1, 2, -1, 3], 1, 2),
        ([-1, -1, 0, -1, -1, 1, -1, -1], 2, 3),
        ([0, 1, 2, *[-1] * 5], 0, 3),
    ],
)
def test_only_this_ranks_experts_get_its_slots(expert_map, rank, ranks):
    held = max(expert_map) + 1
    spec = SimpleNamespace(ep_rank=rank, held=held, slots=held * ranks)
    *slots, shared = routing.slots_of(torch.tensor(expert_map), spec).tolist()
    local = [slot - rank * held if slot // held == rank else -1 for slot in slots]
    assert (local, shared) == (expert_map, held * ranks)
    assert all(0 <= slot < shared for slot in slots)


def test_sglangs_own_placement_needs_no_map():
    assert routing.slots_of(torch.tensor([-1, -1, 0, 1]), SimpleNamespace(ep_rank=1, held=2, slots=4)) is None


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"routing": DEEPSEEK}, 2.5),
        ({"routing": DEEPSEEK, "routed_scale": 2}, 5),
        ({"routing": DEEPSEEK, "weight_on": "gemm1"}, 1),
        ({"routing": DEEPSEEK, "unsummed": True}, 1),
        ({"routing": {**DEEPSEEK, "weight_dtype": "bf16"}, "routed_scale": 2}, 2),
    ],
)
def test_the_routers_scale_waits_for_the_sum_only_where_that_is_the_same(options, factor):
    assert routing.layer_factor(layer("bf16", **options)[1]) == factor


def test_trtllm_rounds_router_weights_only_when_it_routes():
    trtllm = SimpleNamespace(runner="flashinfer_trtllm")
    assert arithmetic.profile_of(trtllm, 16, routes_itself=True) == {"name": "flashinfer-trtllm"}
    assert "weight" not in arithmetic.profile_of(trtllm, 16, routes_itself=False)["round"]


def error_from(module, statement):
    try:
        exec(statement, {"__name__": module, "torch": torch})
    except Exception as error:
        return error
    raise AssertionError(f"{statement} raised nothing")


@pytest.mark.parametrize(
    ("module", "statement", "refuses"),
    [
        ("sglang.srt.layers", "raise ValueError('no')", True),
        ("sglang.srt.layers", "assert False", True),
        ("sglang.srt.layers", "import a_package_that_is_absent", True),
        ("sglang.srt.layers", "raise ImportError('install it') from ModuleNotFoundError()", True),
        ("sglang.srt.layers", "from torch import a_name_that_is_absent", False),
        ("sglang.srt.layers", "torch.ones(2) + torch.ones(3)", False),
        ("sglang.srt.layers", "raise KeyError('no')", False),
        ("sglang.kernels.jit.utils.compile.ninja", "raise RuntimeError('nvcc failed')", False),
        ("torch._ops", "raise NotImplementedError('never built')", False),
    ],
)
def test_only_sglangs_own_statements_refuse(module, statement, refuses):
    assert refusals.is_refusal(error_from(module, statement)) == refuses


def test_a_refusal_is_remembered_and_a_crash_is_not():
    calls = []

    @refusals.cached
    def build(module):
        calls.append(module)
        raise error_from(module, "raise NotImplementedError('no such\\n  kernel')")

    for _ in range(2):
        with pytest.raises(NotImplementedError, match="no such kernel"):
            build("sglang.srt")
        with pytest.raises(NotImplementedError, match="no such\n"):
            build("torch")
    assert calls == ["sglang.srt", "torch", "torch"]
