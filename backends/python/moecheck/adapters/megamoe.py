"""AITER's MegaMoEV2, alone and inside vLLM's DeepSeek-V4 experts. Both are collective."""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck._reports import ran
from moecheck.adapters._options import require, require_layer
from moecheck.adapters._process_group import init_world
from moecheck.adapters._routes import routes_of
from moecheck.adapters._weights import load_experts, with_fused_shared
from moecheck.adapters.aiter import is_gfx950, shuffled_a16w4

_DEFAULT_CAPACITY = 1024
_PARAMETERS = {
    "w13": "w13_weight",
    "w2": "w2_weight",
    "w13_scale": "w13_weight_scale",
    "w2_scale": "w2_weight_scale",
}


def _capacity(params: Params) -> int:
    return 1 << (int(params.get("capacity", _DEFAULT_CAPACITY)) - 1).bit_length()


def _accept(tensors: Tensors, params: Params) -> None:
    activations, options = ("silu", "silu+limit"), ["shared=fused", *(["ep"] if "ranks" in params else [])]
    require_layer(
        "MegaMoEV2", tensors, params, schemes=["mxfp4_a8"], activations=activations, options=options
    )
    require(params.get("placement", "linear") == "linear", "its experts lie on the ranks in a row")
    require(params["experts"] % params.get("ranks", 1) == 0, "its ranks must divide the experts")
    fits = "capacity" in params or len(tensors["x"]) <= _DEFAULT_CAPACITY
    require(fits, f"more than {_DEFAULT_CAPACITY} tokens need a capacity")
    require(is_gfx950(), "MegaMoEV2 needs gfx950")
    require(torch.cuda.current_device() == params.get("ep_rank", 0), "it puts rank r on device r")
    _configuration(tensors, params)


def _accept_vllm(tensors: Tensors, params: Params) -> None:
    from aiter.ops.flydsl.kernels.mega_moe import mega_moe_config

    _accept(tensors, params)
    is_recent = hasattr(mega_moe_config, "build_mega_moe_bundle_plan")
    require(is_recent, "vLLM needs a later AITER, with build_mega_moe_bundle_plan")


def _configuration(tensors: Tensors, params: Params) -> Any:
    """The one that it picks for this call. It has none for a rank without tokens, among others."""
    from aiter.ops.flydsl.kernels.mega_moe.mega_moe_config import select_mega_moe_config

    sizes = {
        "experts_per_rank": len(tensors["w2"]) + bool(params.get("shared_fused")),
        "model_dim": params["hidden"],
        "inter_dim": params["intermediate"],
    }
    if "world_size" in inspect.signature(select_mega_moe_config).parameters:
        sizes["world_size"] = params.get("ranks", 1)
    try:
        return select_mega_moe_config(len(tensors["x"]), _capacity(params), **sizes)
    except ValueError as refusal:
        raise NotImplementedError(f"MegaMoEV2: {refusal}") from None


def _profile(tensors: Tensors, params: Params) -> dict[str, str]:
    """The capacity from which routes travel as MXFP8 differs between its releases."""
    if _configuration(tensors, params).p2p_quant == "none":
        return {"name": "aiter-megamoe"}
    return {"name": "aiter-megamoe", "round": "out", "route_quant": "mxfp8:rceil"}


def _init_shared_memory(group: Any) -> None:
    from mori import shmem

    name: Any = "moecheck"  # recent versions of torch have a type of their own for it
    torch._C._distributed_c10d._register_process_group(name, group)
    shmem.shmem_torch_process_group_init(name)


@functools.cache
def _enter_group() -> None:
    _init_shared_memory(torch.distributed.group.WORLD)


def _prepare(weights: Tensors, params: Params) -> Tensors:
    from aiter.ops.flydsl.kernels.mega_moe import MegaMoEV2

    _enter_group()
    weights = with_fused_shared(weights, params)
    ready = shuffled_a16w4(weights, gate_up=True)
    runtime = MegaMoEV2(
        rank=params.get("ep_rank", 0),
        world_size=params.get("ranks", 1),
        model_dim=params["hidden"],
        inter_dim=params["intermediate"],
        experts=len(weights["w2"]) * params.get("ranks", 1),
        topk=params["top_k"] + bool(params.get("shared_fused")),
        quant="a8w4",
        w1=ready["w13"],
        w1_scale=ready["w13_scale"],
        w2=ready["w2"],
        w2_scale=ready["w2_scale"],
        max_tok_per_rank=_capacity(params),
        swiglu_limit=params.get("limit", 0.0),
    )
    return {"runtime": runtime}


@functools.cache
def _enter_vllm_group() -> None:
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state

    with set_current_vllm_config(VllmConfig()):
        ranks = init_world(parallel_state)
        # The expert-parallel group spans the tensor-parallel one.
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=ranks)
    _init_shared_memory(parallel_state.get_ep_group().cpu_group)


def _prepare_vllm(weights: Tensors, params: Params) -> Tensors:
    from vllm.models.deepseek_v4.amd.mega_moe import DeepseekV4AiterMegaMoEExperts

    _enter_vllm_group()
    settings = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_batched_tokens=_capacity(params)))
    with torch.device(weights["w2"].device):
        experts = DeepseekV4AiterMegaMoEExperts(
            settings,
            num_experts=params["experts"],
            top_k=params["top_k"],
            hidden_size=params["hidden"],
            intermediate_size=params["intermediate"],
            swiglu_limit=params.get("limit"),
            fuse_shared_expert=bool(params.get("shared_fused")),
        )
    load_experts(experts, weights, _PARAMETERS, first_id=params.get("ep_rank", 0) * len(weights["w2"]))
    if params.get("shared_fused"):
        # Its load_shared_expert would quantize an FP8 one into this slot; the case's is MXFP4 already.
        for name, parameter in _PARAMETERS.items():
            getattr(experts, parameter).data[-1].copy_(weights[f"shared_{name}"])
    experts.finalize_weights()
    return {"experts": experts}


def _declared(name: str, module: str, accept: Any, prepare: Any) -> backend:
    return backend(
        name=name,
        requires=["mori.shmem", module],
        device="cuda",
        collective=True,
        accept=accept,
        hidden_multiple=256,
        intermediate_multiple=256,
        prepare=prepare,
        profile=_profile,
        stages=[],
    )


@_declared("aiter-megamoe", "aiter.ops.flydsl.kernels.mega_moe", _accept, _prepare)
def moe(tensors: Tensors, params: Params) -> Any:
    routes = routes_of(tensors, {**params, "shared_fused": False})
    ids, weights = routes.ids.int(), routes.weights
    if params.get("shared_fused"):
        # Each rank's copy of it follows that rank's routed experts, and serves that rank's tokens.
        held = params["experts"] // params.get("ranks", 1)
        ids = torch.where(ids < 0, ids, ids + ids // held)
        ids = torch.nn.functional.pad(ids, (0, 1), value=params.get("ep_rank", 0) * (held + 1) + held)
        weights = torch.nn.functional.pad(weights, (0, 1), value=1.0)
    ran("MegaMoEV2")
    return tensors["runtime"].forward(tensors["x"], weights, ids)


@_declared("vllm-megamoe", "vllm.models.deepseek_v4.amd.mega_moe", _accept_vllm, _prepare_vllm)
def vllm_moe(tensors: Tensors, params: Params) -> Any:
    from vllm.forward_context import override_forward_context

    # It appends the shared expert's route itself.
    routes = routes_of(tensors, {**params, "shared_fused": False})
    # All ranks must pick the same runtime, which it does by the largest batch that the context tells it of.
    batches = SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor([_capacity(params)]))
    ran("DeepseekV4AiterMegaMoEExperts")
    with override_forward_context(SimpleNamespace(dp_metadata=batches)):
        return tensors["experts"](tensors["x"], routes.weights, routes.ids.int())
