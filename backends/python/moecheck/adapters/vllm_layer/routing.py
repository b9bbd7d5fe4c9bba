"""The layer's router: vLLM's own, or one that hands on a case's given routes."""

from typing import Any
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router import zero_expert_router
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

from moecheck._declaration import Params, Tensors
from moecheck.adapters._routes import FLOATS, router_of
from moecheck.adapters.vllm_layer.spec import Spec


class GivenRouter(BaseRouter):  # type: ignore[misc]
    routes: tuple[torch.Tensor, torch.Tensor]  # weights and ids, set before each call

    @property
    def routing_method_type(self) -> Any:
        return RoutingMethodType.Custom

    @property
    def supports_monolithic_kernels(self) -> bool:
        """Monolithic kernels route from logits by themselves."""
        return False

    def _compute_routing(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        weights, ids = self.routes
        return weights, ids.to(torch.int32)  # as from its own routers, unless the kernel asks otherwise


class GivenZeroExpertRouter(zero_expert_router.ZeroExpertRouter):  # type: ignore[misc]
    """vLLM's router runs the zero experts itself, so only its choice is replaced."""

    routes: tuple[torch.Tensor, torch.Tensor]

    def _compute_routing(self, *args: Any, **kwargs: Any) -> Any:
        weights, ids = self.routes
        chosen = weights.clone(), ids.to(torch.int32, copy=True)  # it writes to both
        with mock.patch.object(zero_expert_router, "fused_topk_bias", lambda **others: chosen):
            return super()._compute_routing(*args, **kwargs)


def routing_arguments(spec: Spec) -> dict[str, Any]:
    """Returns FusedMoEFactory's routing arguments, with zeros in place of the router's weights."""
    bias = torch.zeros(spec.experts + spec.zero_experts, dtype=torch.float32)
    if spec.routing is None and spec.zero_experts:
        return {"router": GivenZeroExpertRouter(spec.top_k, spec.experts, bias, spec.experts, "identity")}
    if spec.routing is None:
        return {"router": GivenRouter(spec.top_k, spec.experts)}
    arguments = dict(spec.routing.arguments)
    if spec.zero_experts:
        arguments["zero_expert_type"] = "identity"
    if spec.routing.has_bias:
        arguments["e_score_correction_bias"] = bias
    if spec.routing.is_hashed:
        arguments["hash_indices_table"] = torch.zeros(1, spec.top_k, dtype=torch.int32)
    return arguments


def router_weights(weights: Tensors, params: Params) -> dict[str, Any]:
    """The arguments of FusedMoEFactory that hold the case's own."""
    arguments = {}
    if "bias" in weights:
        arguments["e_score_correction_bias"] = router_of(weights, params).bias
    if "tid2eid" in weights:
        arguments["hash_indices_table"] = weights["tid2eid"]
    if "router_weight" in weights:
        arguments["gate"] = _gate(weights, params)
    return arguments


def _gate(weights: Tensors, params: Params) -> Any:
    matrix, bias = weights["router_weight"], weights.get("router_bias")
    logits_dtype = FLOATS[params["routing"]["logits_dtype"]]
    # Its product has the weights' dtype, unless they are bf16 without a bias.
    is_wide = logits_dtype == torch.float32 and (bias is not None or matrix.dtype != torch.bfloat16)
    with matrix.device:
        gate = GateLinear(
            params["hidden"],
            len(matrix),
            bias=bias is not None,
            out_dtype=logits_dtype,
            params_dtype=torch.float32 if is_wide else matrix.dtype,
        )
    gate.weight.weight_loader(gate.weight, matrix)
    if bias is not None:
        gate.bias.weight_loader(gate.bias, bias)
    gate.quant_method.process_weights_after_loading(gate)
    return gate


class ChosenRoutes:
    """Keeps what vLLM's router chose, as stages. A kernel that routes by itself shows nothing."""

    def __init__(self, router: Any, params: Params) -> None:
        self._stages: Tensors = {}
        select, dtype = router.select_experts, FLOATS[params["routing"]["weight_dtype"]]

        def select_and_keep(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
            weights, ids = select(*args, **kwargs)
            weights = weights.to(dtype).to(weights.dtype)  # vLLM has no argument for this rounding
            self._stages = {"topk_ids": ids, "topk_weights": weights}
            return weights, ids

        router.select_experts = select_and_keep

    def take(self) -> Tensors:
        stages, self._stages = self._stages, {}
        return stages
