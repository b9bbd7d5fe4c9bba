"""A loaded FusedMoE with its router, and one call of it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck._reports import compiling, ran
from moecheck.adapters._routes import is_capturing, router_of
from moecheck.adapters.sglang_layer import refusals, routing, watch, zero_experts
from moecheck.adapters.sglang_layer.checkpoint import tensors_of
from moecheck.adapters.sglang_layer.loading import load
from moecheck.adapters.sglang_layer.plan import Plan, new_layer

# What CUTLASS's callers keep between calls. The others allocate in each call, except Marlin's zeroed locks.
_SCRATCH = (
    *("workspace", "a_ptr", "b_ptr", "out_ptr", "a_scales_ptr", "b_scales_ptr"),
    *("expert_offsets", "problem_sizes1", "problem_sizes2"),
)


class Layer:
    def __init__(self, plan: Plan, weights: Tensors, params: Params) -> None:
        self._plan = plan
        self._tuned_batches: set[int] = set()
        with plan.server.active(), refusals.passing_on():
            watch.install(plan.runner)
            self._factor = routing.layer_factor(params)
            # LongCat's block keeps the factor to itself.
            arguments: dict[str, Any] = (
                {} if plan.spec.zero_experts else {"routed_scaling_factor": self._factor}
            )
            if "routing" in params:
                arguments["routing_method_type"] = routing.method_type(router_of(weights, params))
            with torch.device(weights["w2"].device):
                self.module = new_layer(plan.spec, plan.form, plan.server, **arguments)
            load(self.module, tensors_of(weights, params, plan.spec, plan.form), plan)
            self._routing = routing.Routing(self.module, weights, params, plan.spec)

    def __call__(self, tensors: Tensors, params: Params) -> Tensors:
        plan, x = self._plan, tensors["x"]
        with plan.server.active():
            with refusals.passing_on():
                routes, stages = self._routing(tensors, params)
            try:
                with watch.watching() as seen, self._fresh_scratch(), self._tuning(x):
                    out = self._experts(x, routes)
            except Exception as error:
                if refusals.is_refusal(error):
                    self._warm_up(x)
                raise
        model = [f"as {plan.server.architecture}"] if plan.asked == "auto" else []
        for runner in seen.runners or [plan.runner]:
            for config in (*(seen.tiles or [plan.method]), *model):
                ran(runner, config, fell_back=plan.asked not in ("auto", runner))
        return {"out": out, **stages}

    def _experts(self, x: torch.Tensor, routes: Any) -> Any:
        if self._plan.spec.zero_experts:
            return zero_experts.around(self.module, x, routes, self._plan.spec, self._factor)
        return self.module(x, routes)

    def _warm_up(self, like: torch.Tensor) -> None:
        """A layer that refuses a plain batch too stops the server as it starts. If not, the call failed."""
        spec = self._plan.spec
        slots = spec.top_k + spec.shared
        ids = torch.arange(slots, dtype=torch.int32, device=like.device).repeat(2, 1) % (
            spec.slots + spec.shared
        )
        with refusals.passing_on():
            self.module(
                like.new_ones(2, spec.hidden), routing.standard_output(ids, torch.ones_like(ids).float())
            )

    @contextlib.contextmanager
    def _fresh_scratch(self) -> Iterator[None]:
        """A checked call's new tensors are poisoned and guarded, and in a timed call they cost no kernel."""
        attributes = vars(self.module.scheme or self.module.quant_method)
        kept = {name: attributes[name] for name in _SCRATCH if name in attributes and self._plan.runs_cutlass}
        attributes.update({name: torch.empty_like(tensor) for name, tensor in kept.items()})
        try:
            yield
        finally:
            attributes.update(kept)

    @contextlib.contextmanager
    def _tuning(self, x: torch.Tensor) -> Iterator[None]:
        """A server runs FlashInfer's autotuner before it serves."""
        tunes = self._plan.runner.startswith("flashinfer") and self._plan.server.autotunes
        if not tunes or len(x) in self._tuned_batches or is_capturing(x):
            yield
            return
        from flashinfer.autotuner import autotune

        self._tuned_batches.add(len(x))
        with compiling("FlashInfer's autotuner"), autotune(True):
            yield
