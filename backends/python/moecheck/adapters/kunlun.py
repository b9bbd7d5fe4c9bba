"""vLLM-Kunlun's INT8 method, which routes by itself. Its torch calls the device "cuda"."""

from types import SimpleNamespace
from typing import Any

from moecheck._declaration import Params, Tensors, backend
from moecheck._reports import ran
from moecheck.adapters._options import ROUTING, require, require_layer
from moecheck.adapters._routes import logits_of, router_of
from moecheck.adapters._weights import as_loaded


def _accept(tensors: Tensors, params: Params) -> None:
    options = (*ROUTING, "dtype=fp16")
    require_layer(
        "apply_monolithic", tensors, params, schemes=["int8"], activations=["silu"], options=options
    )
    require("routing" in params, "it routes by itself; use route=logits")
    router = router_of(tensors, params)
    require(router.renormalize, "its routers always renormalize")
    plain_softmax = router.score == "softmax" and router.groups == 1 and router.bias is None
    require(plain_softmax or (router.score == "sigmoid" and router.bias is not None), "it has no such router")


def _prepare(weights: Tensors, params: Params) -> Tensors:
    from vllm_kunlun.quantization.compressed_tensors.compressed_tensors_moe import (
        KunlunCompressedTensorsW8A8Int8MoEMethod,
    )

    # Its constructor wants a model's whole configuration, of which these two methods read one number.
    method = KunlunCompressedTensorsW8A8Int8MoEMethod.__new__(KunlunCompressedTensorsW8A8Int8MoEMethod)
    method.moe = SimpleNamespace(experts_per_token=params["top_k"])
    ready = as_loaded(weights, params)
    layer = SimpleNamespace(
        w13_weight=ready["w13"],
        w2_weight=ready["w2"],
        w13_weight_scale=ready["w13_scale"].clone(),
        w2_weight_scale=ready["w2_scale"].clone(),
    )
    method.process_weights_after_loading(layer)
    return {**weights, "method": method, "layer": layer}


@backend(
    name="kunlun",
    # Importing vLLM's platform starts the plug-in, which registers the operators.
    requires=[
        "vllm_kunlun",
        "vllm.platforms",
        "vllm_kunlun.quantization.compressed_tensors.compressed_tensors_moe",
    ],
    device="cuda",
    graphs=False,
    accept=_accept,
    prepare=_prepare,
    profile="kunlun",
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> Any:
    router = router_of(tensors, params)
    ran(type(tensors["method"]).__name__)
    return tensors["method"].apply_monolithic(
        tensors["layer"],
        tensors["x"],
        logits_of(tensors, params),
        topk_group=router.kept_groups,
        num_expert_group=router.groups,
        global_num_experts=params["experts"],
        scoring_func=router.score,
        routed_scaling_factor=router.scale,
        e_score_correction_bias=router.bias,
    )
