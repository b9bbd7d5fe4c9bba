"""What the adapters to SGLang's runners share."""

import functools
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import activation_of
from moecheck.adapters._routes import Router, Routes


@functools.cache
def publish_settings() -> None:
    """SGLang's layers read the server's settings, and this process's rank. These are the defaults."""
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    publish(ServerArgs(model_path="dummy"), role="test", ranks=SpawnRanks(world_rank=0))


@functools.cache
def enter_context() -> None:
    """Enough for its runners, which need no process group on one rank."""
    from sglang.srt.runtime_context import get_parallel

    publish_settings()
    get_parallel().override_permanently(tp_group=None)


def _activation_fields(params: Params) -> dict[str, float | None]:
    fields = dict.fromkeys(("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"))
    activation = activation_of(params)
    if activation == "situ":
        return {**fields, "gemm1_alpha": params["alpha"], "gemm1_clamp_limit": params["beta"]}
    if activation == "silu+limit":
        return {**fields, "swiglu_limit": params["limit"]}
    if "+alpha" in activation or "+beta" in activation:
        fields.update(gemm1_alpha=params["alpha"], gemm1_beta=params["beta"])
    return {**fields, "gemm1_clamp_limit": params.get("limit")}


def runner_config(tensors: Tensors, params: Params, **fields: Any) -> Any:
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig

    name = params["activation"]
    shared = int(bool(params.get("shared_fused")))
    layout = {
        "num_experts": params["experts"] + shared,
        "num_local_experts": len(tensors["w2"]),
        "num_fused_shared_experts": shared,
        "top_k": params["top_k"] + shared,
    }
    return MoeRunnerConfig(
        hidden_size=params["hidden"],
        intermediate_size_per_partition=params["intermediate"],
        params_dtype=torch.float16 if params["dtype"] == "fp16" else torch.bfloat16,
        activation="silu" if name == "silu_step" else name,
        is_gated=params["gated"],
        gate_up_interleaved=False,
        apply_router_weight_on_input=params["weight_on"] == "gemm1",
        inplace=False,
        no_combine=params["unsummed"],
        no_combine_keep_router_weight=params["unsummed"],
        **_activation_fields(params),
        **{**layout, **fields},
    )


def topk_config(router: Router) -> Any:
    from sglang.srt.layers.moe.topk import TopKConfig

    # Its models send a biased sigmoid router down the grouped path, with one group if they have none.
    grouped = router.groups > 1 or (router.score == "sigmoid" and router.bias is not None)
    return TopKConfig(
        top_k=router.top_k,
        use_grouped_topk=grouped,
        num_expert_group=router.groups if grouped else None,
        topk_group=router.kept_groups if grouped else None,
        renormalize=router.renormalize,
        correction_bias=router.bias,
        scoring_func=router.score.replace("_", ""),
        routed_scaling_factor=router.scale,
    )


def select(x: torch.Tensor, logits: torch.Tensor, router: Router) -> tuple[torch.Tensor, torch.Tensor]:
    """Its routers leave the scaling factor to the sum over routes, where no stage would show it."""
    from sglang.srt.layers.moe.topk import select_experts

    weights, ids, _ = select_experts(x, logits, topk_config(router))
    return weights if router.scale == 1 else weights * router.scale, ids


def topk_output(routes: Routes) -> Any:
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    return StandardTopKOutput(topk_weights=routes.weights, topk_ids=routes.ids.int(), router_logits=None)
