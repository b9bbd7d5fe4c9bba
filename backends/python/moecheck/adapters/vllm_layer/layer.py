"""A loaded layer, and its calls."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.platforms import current_platform
from vllm.utils import flashinfer

from moecheck._declaration import Params, Tensors
from moecheck._reports import compiling
from moecheck.adapters._routes import is_capturing
from moecheck.adapters.vllm_layer import checkpoint, grouped, process
from moecheck.adapters.vllm_layer.building import Tactic, build, loading, make_room, server_config
from moecheck.adapters.vllm_layer.compilers import watch_compilers
from moecheck.adapters.vllm_layer.routing import ChosenRoutes, router_weights
from moecheck.adapters.vllm_layer.shared_expert import SharedExpert
from moecheck.adapters.vllm_layer.spec import Spec
from moecheck.adapters.vllm_layer.witness import Witness
from moecheck.adapters.vllm_layer.workspaces import Workspaces


def finish_loading(runner: Any) -> None:
    """The step in which vLLM converts the weights for its kernel."""
    watch_compilers()
    runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)


def experts_of(runner: Any) -> Any:
    kernel = runner.routed_experts.quant_method.moe_kernel
    return None if kernel is None else kernel.fused_experts


class Layer:
    def __init__(self, spec: Spec, tactic: Tactic, weights: Tensors, params: Params) -> None:
        make_room(spec)
        self._spec = spec
        round_robin = _is_round_robin(weights)
        self._config = server_config(spec, tactic, round_robin=round_robin)
        with loading(self._config, spec, tactic):
            arguments = router_weights(weights, params)
            if round_robin and spec.routing is None:
                arguments["num_expert_group"] = 2  # it places experts so only in a model that has groups
            if "shared_w2" in weights and not params.get("shared_fused"):
                arguments["shared_experts"] = SharedExpert(weights)
            self.runner = build(spec, tactic, **arguments)
            checkpoint.load(self.runner.routed_experts, spec, weights, params)
            finish_loading(self.runner)
        # The custom op around these is only a boundary for torch.compile.
        has_shared = "shared_experts" in arguments
        self.runner._forward_entry = moe_runner._moe_forward_shared if has_shared else moe_runner._moe_forward
        self._workspaces = Workspaces()
        # The router for zero experts hides which of them it chose.
        shows_routes = spec.routing is not None and not spec.zero_experts
        self._routes = ChosenRoutes(self.runner.router, params) if shows_routes else None
        experts, method = experts_of(self.runner), self.runner.routed_experts.quant_method
        self._witness = Witness(experts, method, is_named=tactic.backend != "auto")
        if _is_autotuned(experts):
            self._autotune()

    def __call__(self, tensors: Tensors, params: Params) -> Tensors:
        x: torch.Tensor = tensors["x"]
        if self._spec.routing is None:
            self.runner.router.routes = _given_routes(tensors, params)
        with self._witness.reporting():
            # With given routes or a gate of its own, the layer takes any tensor for the logits.
            out = self._forward(x, tensors.get("logits", x), tensors.get("input_ids"))
        return {"out": out, **(self._routes.take() if self._routes else {})}

    def on_masked_rows(self, tensors: Tensors, params: Params) -> torch.Tensor:
        with self._witness.reporting(), self._calling(tensors["counts"], tokens=None):
            return grouped.run(self.runner.routed_experts, tensors, params)

    def _forward(self, x: torch.Tensor, logits: torch.Tensor, input_ids: torch.Tensor | None) -> Any:
        with self._calling(x, len(x)):
            return self.runner(x, logits, input_ids)

    @contextlib.contextmanager
    def _calling(self, an_input: torch.Tensor, tokens: int | None) -> Iterator[None]:
        self._workspaces.begin_call(is_captured=is_capturing(an_input))
        with (
            set_current_vllm_config(self._config),
            set_forward_context(None, self._config, num_tokens=tokens),
        ):
            yield

    def _autotune(self) -> None:
        """Makes one call at the largest batch, as a server does. FlashInfer tunes smaller ones from it."""
        spec, tokens = self._spec, self._config.scheduler_config.max_num_batched_tokens
        with process.device():
            x = torch.randn(tokens, spec.hidden, dtype=spec.dtype)
            logits = torch.randn(tokens, spec.experts + spec.zero_experts)
            input_ids = torch.zeros(tokens, dtype=torch.int64)
        if spec.routing is None:
            self.runner.router.routes = tuple(logits.softmax(dim=1).topk(spec.top_k))
        skipped = envs.VLLM_FLASHINFER_AUTOTUNE_SKIP_OPS
        options = {"skip_ops": set(skipped)} if skipped else {}
        with compiling("FlashInfer's autotuning"), flashinfer.autotune(tune_mode=True, **options):
            self._forward(x, logits.to(self.runner.moe_config.router_logits_dtype), input_ids)


def _is_round_robin(weights: Tensors) -> bool:
    if "expert_map" not in weights:
        return False
    return bool(((weights["expert_map"] >= 0).nonzero().flatten().diff() > 1).any())


def _is_autotuned(experts: Any) -> bool:
    is_flashinfers = type(experts).__name__.startswith(("FlashInfer", "TrtLlm"))
    return is_flashinfers and bool(flashinfer.has_flashinfer() and current_platform.has_device_capability(90))


def _given_routes(tensors: Tensors, params: Params) -> tuple[torch.Tensor, torch.Tensor]:
    weights, ids = tensors["topk_weights"], tensors["topk_ids"]
    if not params.get("shared_fused"):
        return weights, ids
    pad = torch.nn.functional.pad
    return pad(weights, (0, 1), value=1.0), pad(ids, (0, 1), value=params["experts"])
