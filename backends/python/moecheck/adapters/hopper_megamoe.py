"""Mega MoE for Hopper on one rank, from two forks of DeepGEMM. Both are imported as `deep_gemm`."""

import functools
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters import _vllm_steps
from moecheck.adapters._options import SWIGLU, require, require_layer
from moecheck.adapters._routes import routes_of
from moecheck.adapters._weights import as_loaded

_ONE_RANK = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)
_LEAST_CAPACITY = 2048
_MOST_SLOTS = 32  # one for each lane of a warp
_KEPT_BUFFERS = 4  # a captured graph still uses its own after a larger call

_Matrix = tuple[torch.Tensor, torch.Tensor]  # codes and scales


def _slots(params: Params) -> int:
    return int(params["top_k"]) + bool(params.get("shared_fused"))


def _require_common(entry: str, tensors: Tensors, params: Params, activations: tuple[str, ...]) -> None:
    options = ("ep", "shared=fused", "row_padding")
    require_layer(entry, tensors, params, schemes=["fp8_block"], activations=activations, options=options)
    require(torch.cuda.get_device_capability()[0] == 9, "this kernel is for Hopper")
    require(_slots(params) <= _MOST_SLOTS, f"it takes at most {_MOST_SLOTS} slots")
    fits = params["hidden"] <= 8192 and params["intermediate"] <= 4096
    require(fits, "it takes a hidden size of at most 8192, and an intermediate one of at most 4096")


def _require_fork(function: str, fork: str) -> None:
    import deep_gemm

    require(hasattr(deep_gemm, function), f"the installed deep_gemm is not {fork}")


def _matrices(tensors: Tensors) -> tuple[_Matrix, _Matrix]:
    return (tensors["w13"], tensors["w13_scale"]), (tensors["w2"], tensors["w2_scale"])


def _transformed(weights: Tensors, params: Params, transform: Any) -> Tensors:
    ready = as_loaded(weights, params)
    (ready["w13"], ready["w13_scale"]), (ready["w2"], ready["w2_scale"]) = transform(*_matrices(ready))
    return ready


def _buffer_sizes(experts: int, tokens: int, params: Params) -> tuple[int, ...]:
    """The capacity is compiled into the kernel, so batch sizes share it."""
    capacity = max(_LEAST_CAPACITY, 1 << (tokens - 1).bit_length())
    return experts, capacity, _slots(params), params["hidden"], params["intermediate"]


def _accept(tensors: Tensors, params: Params) -> None:
    _require_common("fp8_fp4_mega_moe", tensors, params, SWIGLU)
    _require_fork("transform_fp8_block_sf_for_sm90_mega_moe", "vLLM's, which has Mega MoE for Hopper")
    # Its last step sums a row in one or two chunks, each a multiple of 256.
    multiple = 256 if params["hidden"] <= 4096 else 512
    require(params["hidden"] % multiple == 0, f"this hidden size must be a multiple of {multiple}")
    require(params["intermediate"] % 128 == 0, "it takes whole blocks of 128")
    if params["tactic"] == "vllm":
        _vllm_steps.require_vllm()


def _prepare(weights: Tensors, params: Params) -> Tensors:
    import deep_gemm

    return _transformed(weights, params, deep_gemm.transform_weights_for_mega_moe)


@functools.lru_cache(maxsize=_KEPT_BUFFERS)
def _buffer(*sizes: int) -> Any:
    import deep_gemm

    return deep_gemm.get_symm_buffer_for_mega_moe(_ONE_RANK, *sizes, mma_type="fp8xfp8")


@backend(
    name="deepgemm-megamoe",
    requires=["deep_gemm"],
    device="cuda",
    accept=_accept,
    prepare=_prepare,
    tactics=["default", "vllm"],
    hidden_multiple=256,
    intermediate_multiple=128,
    profile={"name": "weight-on-h", "weight_on": "act"},
    stages=[],
    poison_allocations=False,
)
def deepgemm_moe(tensors: Tensors, params: Params) -> torch.Tensor:
    import deep_gemm

    x, routes = tensors["x"], routes_of(tensors, params).on_this_rank(tensors)
    out, tokens = torch.empty(x.shape, dtype=x.dtype, device=x.device), len(x)
    if tokens == 0:
        return out
    buffer = _buffer(*_buffer_sizes(routes.experts, tokens, params))
    if params["tactic"] == "vllm":
        _, scales = _vllm_steps.quantize_groups(x, buffer.x[:tokens])
    else:
        codes, scales = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=False)
        buffer.x[:tokens].copy_(codes)
    buffer.x_sf[:tokens].copy_(scales.view(buffer.x_sf.dtype))
    buffer.topk_idx[:tokens].copy_(routes.ids)
    buffer.topk_weights[:tokens].copy_(routes.weights)
    deep_gemm.fp8_fp4_mega_moe(
        out,
        *_matrices(tensors),
        buffer,
        activation_clamp=params.get("limit"),
        activation_alpha=params["alpha"],
        activation_beta=params["beta"],
    )
    return out


def _has_large_tiles(tensors: Tensors, params: Params) -> bool:
    experts = len(tensors["w2"]) + bool(params.get("shared_fused"))
    return len(tensors["x"]) * _slots(params) >= 64 * experts


def _profile_sglang(tensors: Tensors, params: Params) -> dict[str, Any]:
    """Only what is not legal undeclared. Its large tiles keep the running sum in the FP8 accumulator."""
    declared = {"name": "h-per-64", "weight_on": "act", "act_quant": "aiter_group/group=64"}
    if not _has_large_tiles(tensors, params):
        return declared
    # From a hidden size of 7168 it rescales in one step, which has other last bits and the same bound.
    return {**declared, "name": "h-per-64-rescaled", "unit": "sm90_wgmma_fp8", "scaling": "block_rescaled"}


def _accept_sglang(tensors: Tensors, params: Params) -> None:
    _require_common("fp8_mega_moe", tensors, params, ("silu", "silu+limit"))
    _require_fork("mega_moe_pre_dispatch_sm90", "sgl-deep-gemm")
    hidden = params["hidden"]
    aligned = hidden % 512 == params["intermediate"] % 256 == 0
    require(aligned, "its rows of scales need multiples of 512 for hidden, and of 256 for intermediate")
    if _has_large_tiles(tensors, params):
        chunks = 7 if hidden % 7 == 0 else 4 if hidden >= 1024 else 1
    else:
        chunks = 2 if hidden > 4096 else 1
    require(
        hidden % (256 * chunks) == 0, f"it sums this batch's rows in {chunks} chunks of a multiple of 256"
    )


def _prepare_sglang(weights: Tensors, params: Params) -> Tensors:
    import deep_gemm

    return _transformed(weights, params, deep_gemm.transform_weights_for_mega_moe_sm90)


@functools.lru_cache(maxsize=_KEPT_BUFFERS)
def _sglang_buffer(*sizes: int) -> Any:
    """A plain tensor stands in for symmetric memory, as it does in vLLM's fork for one rank."""
    import deep_gemm
    from torch.distributed import _symmetric_memory

    def rendezvous(buffer: torch.Tensor, group: Any) -> SimpleNamespace:
        return SimpleNamespace(buffer_ptrs=[buffer.data_ptr()])

    with mock.patch.multiple(_symmetric_memory, empty=torch.empty, rendezvous=rendezvous):
        return deep_gemm.get_symm_buffer_for_sm90_mega_moe(_ONE_RANK, *sizes)


@backend(
    name="sglang-megamoe",
    requires=["deep_gemm"],
    device="cuda",
    accept=_accept_sglang,
    prepare=_prepare_sglang,
    hidden_multiple=512,
    intermediate_multiple=256,
    profile=_profile_sglang,
    stages=[],
    poison_allocations=False,
)
def sglang_moe(tensors: Tensors, params: Params) -> torch.Tensor:
    import deep_gemm

    x, routes = tensors["x"].contiguous(), routes_of(tensors, params).on_this_rank(tensors)
    out, tokens = torch.empty_like(x), len(x)
    if tokens == 0:
        return out
    buffer = _sglang_buffer(*_buffer_sizes(routes.experts, tokens, params))
    inputs = x, routes.ids.int().contiguous(), routes.weights.contiguous()
    staged = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
    deep_gemm.mega_moe_pre_dispatch_sm90(*inputs, *staged, tokens)
    deep_gemm.fp8_mega_moe(out, *_matrices(tensors), buffer, activation_clamp=params.get("limit"))
    return out
