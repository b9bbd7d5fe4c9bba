"""From a case's routing to what FusedMoE takes: SGLang's own TopK, or the given routes."""

from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import require
from moecheck.adapters._routes import Router, logits_of, router_of, routes_of
from moecheck.adapters.sglang_layer.spec import Spec


def slots_of(expert_map: torch.Tensor, spec: Spec) -> torch.Tensor | None:
    """Each expert's slot, and then the fused shared expert's. None if every expert is in the slot of its id.

    SGLang gives a rank consecutive slots, and places experts in another way by mapping their ids.
    """
    first = spec.ep_rank * spec.held
    others = [slot for slot in range(spec.slots) if not first <= slot < first + spec.held]
    slots, elsewhere = [], 0
    for local in expert_map.tolist():
        slots.append(first + local if local >= 0 else others[elsewhere % len(others)])
        elsewhere += local < 0
    if slots == list(range(spec.slots)):
        return None
    return torch.tensor([*slots, spec.slots], dtype=torch.int32, device=expert_map.device)


def layer_factor(params: Params) -> float:
    """`routed_scaling_factor`. As in DeepSeek, it holds the router's scale where that gives the same."""
    routing = params.get("routing")
    may_wait = (
        routing is not None
        and routing["weight_dtype"] == "f32"
        and params["weight_on"] == "output"
        and not (params["unsummed"] or params.get("shared_fused"))
    )
    return float(params.get("routed_scale", 1) * (params["routing"]["scale"] if may_wait else 1))


def method_type(router: Router) -> Any:
    """How a model names its router to the TRT-LLM kernels, which route from logits themselves."""
    from sglang.srt.layers.moe.utils import RoutingMethodType

    if router.bias is not None:
        return RoutingMethodType.DeepSeekV3 if router.score == "sigmoid" else RoutingMethodType.Unspecified
    names = {"softmax": ("Default", "Renormalize"), "sigmoid": ("Sigmoid", "SigmoidRenorm")}
    return RoutingMethodType[names.get(router.score, ("Unspecified",) * 2)[router.renormalize]]


class Routing:
    def __init__(self, layer: Any, weights: Tensors, params: Params, spec: Spec) -> None:
        self._spec = spec
        self._factor = layer_factor(params)
        # Some runners leave the factor to the router.
        self._scales_weights = layer.should_fuse_routed_scaling_factor_in_topk and not spec.zero_experts
        self._in_weights = self._factor if self._scales_weights else 1.0
        self._routed_scale = params.get("routed_scale", 1)
        self._slots = slots_of(weights["expert_map"], spec) if "expert_map" in weights else None
        require(self._slots is None or not spec.zero_experts, "LongCat refuses another placement of experts")
        self._topk = self._new_topk(layer, router_of(weights, params)) if "routing" in params else None

    def __call__(self, tensors: Tensors, params: Params) -> tuple[Any, Tensors]:
        """SGLang's TopKOutput, and the stages that the call wants."""
        from sglang.srt.layers.moe.topk import TopKOutputFormat

        if self._topk is not None and self._topk.topk_config.output_format == TopKOutputFormat.BYPASSED:
            return self._topk(tensors["x"], logits_of(tensors, params)), {}
        routes = routes_of(
            tensors, {**params, "experts": self._spec.experts + self._spec.zero_experts}, self._select
        )
        ids = routes.ids.int()
        if self._slots is not None:
            ids = torch.where(ids < 0, -1, self._slots[ids.clamp(min=0)])
        weights = _scaled(routes.weights, self._in_weights) if self._topk is None else routes.weights
        if self._spec.shared and self._factor != 1:
            weights[:, -1] = self._in_weights / self._factor
        stages = {name: routes.stages[name] for name in params["stages"] if name in routes.stages}
        if "topk_weights" in stages:
            # A case's weights hold the router's scale, and not `routed_scale`.
            missing = self._factor / self._routed_scale / self._in_weights
            stages["topk_weights"] = _scaled(stages["topk_weights"], missing)
        return standard_output(ids, weights), stages

    def _select(self, x: torch.Tensor, logits: torch.Tensor, router: Router) -> tuple[Any, Any]:
        assert self._topk is not None
        output = self._topk(x, logits) if len(x) else self._topk.empty_topk_output(x.device)
        left_out = router.scale * self._routed_scale / self._factor
        return _scaled(output.topk_weights, left_out), output.topk_ids

    def _new_topk(self, layer: Any, router: Router) -> Any:
        from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat

        # Its models send a biased sigmoid router down the grouped path, with one group if they have none.
        grouped = router.groups > 1 or (router.score == "sigmoid" and router.bias is not None)
        adds_routes = self._spec.shared or self._spec.zero_experts
        needs_ids = self._slots is not None or adds_routes or router.scale != self._factor
        topk = TopK(
            top_k=router.top_k,
            layer_id=0,
            use_grouped_topk=grouped,
            num_expert_group=router.groups if grouped else None,
            topk_group=router.kept_groups if grouped else None,
            renormalize=router.renormalize,
            scoring_func=router.score.replace("_", ""),
            correction_bias=router.bias,
            routed_scaling_factor=self._factor,
            apply_routed_scaling_factor_on_output=self._scales_weights,
            output_format=TopKOutputFormat.STANDARD if needs_ids else None,
        )
        if self._spec.zero_experts:
            topk.forward = topk.forward_native  # as LongCat does
        topk.bind_runner_backend(layer.runner_backend, routing_method_type=layer.routing_method_type)
        return topk


def standard_output(ids: torch.Tensor, weights: torch.Tensor) -> Any:
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    # Marlin's runner wants logits, but reads only how many rows they have.
    return StandardTopKOutput(topk_weights=weights, topk_ids=ids, router_logits=weights)


def _scaled(weights: torch.Tensor, factor: float) -> torch.Tensor:
    return weights if factor == 1 else weights * factor
