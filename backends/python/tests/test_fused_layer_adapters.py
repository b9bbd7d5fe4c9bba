"""The adapters to Hopper's Mega MoE kernels and to SonicMoE, against stand-ins that compute on the CPU."""

import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest
import torch
from fake_grouped_gemms import vllm_quantize
from layer_cases import GPT_OSS, INPUTS, E, K, T

from moecheck._declaration import Kernel, Params, Tensors, declaration_of
from moecheck.adapters import hopper_megamoe, sonicmoe
from moecheck.adapters._unfused import quantize_groups
from moecheck.tensors import dequantized

HIDDEN, WIDTH = 512, 256
DEEPGEMM, SGLANG, SONIC = hopper_megamoe.deepgemm_moe, hopper_megamoe.sglang_moe, sonicmoe.moe
Matrix = tuple[torch.Tensor, torch.Tensor]


def expert(x: torch.Tensor, w13: torch.Tensor, w2: torch.Tensor, **more: Any) -> torch.Tensor:
    gate, up = (w13.float() @ x.float() + more.get("b13", 0)).chunk(2)
    limit = more.get("limit") or torch.inf
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    h = gate * torch.sigmoid(more.get("alpha", 1) * gate) * (up + more.get("beta", 0))
    return w2.float() @ h + more.get("b2", 0)


def transform(first: Matrix, second: Matrix) -> tuple[Matrix, Matrix]:
    """Any layout will do, if the kernel gives nonsense without it."""
    return (first[0].view(torch.uint8).flip(1), first[1].flip(1)), second


def symmetric_buffer(
    group: Any, experts: int, capacity: int, top_k: int, hidden: int, *_: int, **__: str
) -> Any:
    assert group.size() == 1
    return SimpleNamespace(
        experts=experts,
        x=torch.empty(capacity, hidden, dtype=torch.float8_e4m3fn),
        x_sf=torch.empty(capacity, hidden // 128, dtype=torch.int32),
        topk_idx=torch.empty(capacity, top_k, dtype=torch.int64),
        topk_weights=torch.empty(capacity, top_k),
    )


def pre_dispatch(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *rest: Any) -> None:
    *staged, tokens = rest
    assert ids.dtype == torch.int32 and x.is_contiguous()
    codes, scales = quantize_groups(x)
    for target, source in zip(staged, (codes, scales.view(torch.int32), ids, weights), strict=True):
        target[:tokens].copy_(source)


def mega_moe(out: torch.Tensor, first: Matrix, second: Matrix, buffer: Any, **options: float | None) -> None:
    w13, w2 = (
        dequantized({"w": codes.view(torch.uint8), "w_scale": scales}, {"scheme": "fp8_block"}, "w")
        for codes, scales in transform(first, second)
    )
    assert len(w13) == buffer.experts
    names = {"activation_clamp": "limit", "activation_alpha": "alpha", "activation_beta": "beta"}
    activation = {names[name]: value for name, value in options.items()}
    for token in range(len(out)):
        x = buffer.x[token].float() * buffer.x_sf[token].view(torch.float32).repeat_interleave(128)
        routes = zip(buffer.topk_idx[token], buffer.topk_weights[token], strict=True)
        out[token] = sum(w * expert(x, w13[e], w2[e], **activation) for e, w in routes if e >= 0)


def general_routing(x: torch.Tensor, *arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
    weights, tokens, ids, w1, b1, w2, b2, experts = arguments
    assert tokens.dtype == ids.dtype == torch.int32 and tokens.is_contiguous() and (tokens.diff() >= 0).all()
    assert w1.shape[2] == experts and w1.stride(1) == w2.stride(1) == 1
    assert options["activation_type"] == "swiglu"
    out, halves = torch.zeros(x.shape), torch.arange(len(w1)).view(-1, 2).T.flatten()
    for w, token, e in zip(weights, tokens, ids, strict=True):
        biases = {} if b1 is None else {"b13": b1[e, halves], "b2": b2[e]}
        out[token] += w * expert(x[token], w1[halves, :, e], w2[..., e], **biases)
    return out.to(x.dtype), None


MODULES: dict[Kernel, dict[str, dict[str, object]]] = {
    DEEPGEMM: {
        "deep_gemm": {
            "transform_fp8_block_sf_for_sm90_mega_moe": None,
            "transform_weights_for_mega_moe": transform,
            "get_symm_buffer_for_mega_moe": symmetric_buffer,
            "per_token_cast_to_fp8": lambda x, use_ue8m0: quantize_groups(x),
            "fp8_fp4_mega_moe": mega_moe,
        },
        "vllm": {"__spec__": ModuleSpec("vllm", None)},
        "vllm.model_executor.layers.quantization.utils.fp8_utils": {
            "per_token_group_quant_fp8": vllm_quantize
        },
    },
    SGLANG: {
        "deep_gemm": {
            "transform_weights_for_mega_moe_sm90": transform,
            "get_symm_buffer_for_sm90_mega_moe": symmetric_buffer,
            "mega_moe_pre_dispatch_sm90": pre_dispatch,
            "fp8_mega_moe": mega_moe,
        }
    },
    SONIC: {
        "sonicmoe": {"moe_general_routing_inputs": general_routing},
        "sonicmoe.enums": {"ActivationType": SimpleNamespace(SWIGLU="swiglu")},
    },
}
Install = Callable[[Kernel], None]


@pytest.fixture
def install(monkeypatch: pytest.MonkeyPatch) -> Iterator[Install]:
    def library_of(kernel: Kernel) -> None:
        for name, members in MODULES[kernel].items():
            module = ModuleType(name)
            vars(module).update(members)
            monkeypatch.setitem(sys.modules, name, module)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    yield library_of
    hopper_megamoe._buffer.cache_clear()
    hopper_megamoe._sglang_buffer.cache_clear()


def case(kernel: Kernel, *, bias: bool = False, **options: Any) -> tuple[Tensors, Params]:
    """Wider than those of layer_cases, which SGLang's kernel does not take."""
    torch.manual_seed(0)
    params = {
        "op": "moe_layer",
        "tactic": "default",
        "scheme": "bf16" if kernel is SONIC else "fp8_block",
        "dtype": "bf16",
    }
    params |= {"experts": E, "top_k": K, "hidden": HIDDEN, "intermediate": WIDTH, "activation": "silu"}
    params |= {"gated": True, "alpha": 1.0, "beta": 0.0, "weight_on": "output", "unsummed": False, **options}
    held, tensors = E // params.get("ep_size", 1), {}
    for name, (rows, cols) in {"w13": (2 * WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}.items():
        values = torch.randn(held, rows, cols)
        if kernel is SONIC:
            tensors[name] = (values / 16).bfloat16()
        else:
            tensors[name] = values.to(torch.float8_e4m3fn).view(torch.uint8)
            tensors[f"{name}_scale"] = torch.rand(held, rows // 128, cols // 128) / 4
    if params.get("shared_fused"):
        tensors |= {f"shared_{name}": tensor[1].clone() for name, tensor in tensors.items()}
    if bias:
        tensors |= {"b13": torch.randn(held, 2 * WIDTH), "b2": torch.randn(held, HIDDEN)}
    if held < E:
        tensors["expert_map"] = (torch.arange(E, dtype=torch.int32) - held).clamp(min=-1)
    tensors |= {"topk_ids": torch.randint(E, (T, K)), "topk_weights": torch.rand(T, K)}
    return {**tensors, "x": torch.randn(T, HIDDEN).bfloat16()}, params


def output_of(kernel: Kernel, tensors: Tensors, params: Params) -> torch.Tensor:
    declared = declaration_of(kernel)
    assert declared.accept and declared.prepare
    declared.accept({name: tensor.to("meta") for name, tensor in tensors.items()}, params)
    weights = declared.prepare({name: t.clone() for name, t in tensors.items() if name not in INPUTS}, params)
    return kernel({**weights, **{name: t for name, t in tensors.items() if name in INPUTS}}, params)


def plain_layer(tensors: Tensors, params: Params) -> torch.Tensor:
    w13, w2 = (dequantized(tensors, params, name) for name in ("w13", "w2"))
    local, out = tensors.get("expert_map", torch.arange(E)), torch.zeros(T, HIDDEN)
    for token, x in enumerate(tensors["x"]):
        for e, w in zip(tensors["topk_ids"][token], tensors["topk_weights"][token], strict=True):
            if e >= 0 and local[e] >= 0:
                biases = {name: tensors[name][e] for name in ("b13", "b2") if name in tensors}
                out[token] += w * expert(x, w13[local[e]], w2[local[e]], **params, **biases)
        if params.get("shared_fused"):
            out[token] += expert(x, w13[1], w2[1], **params)
    return out


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        *((kernel, options) for kernel in MODULES for options in ({}, {"shared_fused": True})),
        *((kernel, {"ep_size": 2, "ep_rank": 1}) for kernel in (DEEPGEMM, SGLANG)),
        (DEEPGEMM, GPT_OSS),
        (DEEPGEMM, {"tactic": "vllm"}),
        (SGLANG, {"limit": 2.0}),
        (SONIC, {"bias": True}),
    ],
)
def test_the_calls_make_the_layer(kernel: Kernel, options: Params, install: Install) -> None:
    install(kernel)
    tensors, params = case(kernel, **options)
    if declaration_of(kernel).empty_slots:
        tensors["topk_ids"][:2] = torch.tensor([[-1, 6], [-1, -1]])
    out, expected = output_of(kernel, tensors, params), plain_layer(tensors, params)
    # This looks for misplaced rows and scales. Judging the arithmetic takes the real library.
    assert out.dtype == torch.bfloat16
    assert (out - expected).norm() < (0.01 if kernel is SONIC else 0.08) * expected.norm()


@pytest.mark.parametrize("kernel", MODULES)
def test_an_empty_batch(kernel: Kernel, install: Install) -> None:
    install(kernel)
    tensors, params = case(kernel)
    tensors |= {name: tensor[:0] for name, tensor in tensors.items() if name in INPUTS}
    assert output_of(kernel, tensors, params).shape == (0, HIDDEN)


@pytest.mark.parametrize(
    ("kernel", "options", "reason"),
    [
        (DEEPGEMM, {"hidden": 384}, "multiple of 256"),
        (DEEPGEMM, {"hidden": 4352}, "multiple of 512"),
        (DEEPGEMM, {"intermediate": 192}, "whole blocks"),
        (DEEPGEMM, {"top_k": 32, "shared_fused": True}, "32 slots"),
        (DEEPGEMM, {"bias": True}, "expert_bias"),
        (SGLANG, {"hidden": 256}, "rows of scales"),
        (SGLANG, {"intermediate": 8192}, "at most 4096"),
        (SGLANG, GPT_OSS, "activation"),
        (SONIC, {"limit": 7.0}, "activation"),
        (SONIC, {"intermediate": 100}, "16 bytes"),
        (SONIC, {"ep_size": 2, "ep_rank": 1}, "does not take ep"),
    ],
)
def test_what_cannot_be_passed_on_is_refused(
    kernel: Kernel, options: Params, reason: str, install: Install
) -> None:
    install(kernel)
    with pytest.raises(NotImplementedError, match=reason):
        output_of(kernel, *case(kernel, **options))


@pytest.mark.parametrize(("kernel", "other"), [(DEEPGEMM, SGLANG), (SGLANG, DEEPGEMM)])
def test_the_other_fork_is_refused(kernel: Kernel, other: Kernel, install: Install) -> None:
    install(other)
    with pytest.raises(NotImplementedError, match="the installed deep_gemm is not"):
        output_of(kernel, *case(kernel))


def test_sglangs_sizes_depend_on_the_batch(install: Install) -> None:
    install(SGLANG)
    tensors, params = case(SGLANG, hidden=1536)
    accept = declaration_of(SGLANG).accept
    assert accept
    accept({**tensors, "x": torch.empty(64 * E // K - 1, 0)}, params)
    with pytest.raises(NotImplementedError, match="4 chunks"):
        accept({**tensors, "x": torch.empty(64 * E // K, 0)}, params)


def test_sonicmoe_gets_no_slot_without_an_expert(install: Install) -> None:
    install(SONIC)
    tensors, params = case(SONIC)
    tensors["topk_ids"][0, 0] = -1
    with pytest.raises(NotImplementedError, match="must have an expert"):
        output_of(SONIC, tensors, params)


def test_sglang_declares_its_rescaled_sum_only_for_large_batches():
    profile = declaration_of(SGLANG).profile
    params = {"top_k": 8}

    def declared(tokens):
        return profile({"x": torch.empty(tokens, 1), "w2": torch.empty(128, 1)}, params)

    assert "scaling" not in declared(1023) and declared(1024)["scaling"] == "block_rescaled"
    assert declared(1)["act_quant"].endswith("/group=64") and declared(1)["weight_on"] == "act"
