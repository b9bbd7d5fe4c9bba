"""Calls FusedMoEFactory as a model does, for one rank of the layer."""

import contextlib
import copy
import functools
import gc
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic
from vllm.utils.torch_utils import set_default_torch_dtype

from moecheck.adapters.vllm_layer import batched, process
from moecheck.adapters.vllm_layer.quantization import environment_of, quantization_of
from moecheck.adapters.vllm_layer.routing import routing_arguments
from moecheck.adapters.vllm_layer.spec import Spec

_SERVED_TOKENS = 8192  # --max-num-batched-tokens of a server on a large GPU
_LARGE = 1 << 27  # weights in one projection of all experts


@dataclass(frozen=True)
class Tactic:
    backend: str  # the value of --moe-backend
    is_batched: bool


class Refusal(NotImplementedError):  # noqa: N818 (it is no error)
    """vLLM would not start with this layer and this back end."""


@functools.cache
def _defaults() -> Any:
    process.start()
    return VllmConfig()


def server_config(spec: Spec, tactic: Tactic, *, round_robin: bool = False) -> Any:
    """A config for one layer, which registers itself there. Copying is far quicker than making one."""
    config = copy.copy(_defaults())
    for part in ("kernel_config", "scheduler_config", "parallel_config", "compilation_config"):
        setattr(config, part, copy.copy(getattr(config, part)))
    config.compilation_config.static_forward_context = {}
    config.compilation_config.static_all_moe_layers = []
    config.kernel_config.moe_backend = tactic.backend
    config.scheduler_config.max_num_batched_tokens = spec.capacity or _SERVED_TOKENS
    config.parallel_config.enable_expert_parallel = spec.expert_parallel
    config.parallel_config.expert_placement_strategy = "round_robin" if round_robin else "linear"
    return config


@contextlib.contextmanager
def loading(config: Any, spec: Spec, tactic: Tactic) -> Iterator[None]:
    """The state in which a server builds a model and loads its weights."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(spec.dtype))
        stack.enter_context(torch.no_grad())
        stack.enter_context(
            mock.patch.object(moe_config, "get_tensor_model_parallel_rank", lambda: spec.rank)
        )
        stack.enter_context(mock.patch.dict(os.environ, environment_of(spec)))
        if tactic.is_batched:
            stack.enter_context(batched.dispatching_locally())
            # Without this, vLLM never picks Humming's batched class.
            stack.enter_context(mock.patch.dict(os.environ, VLLM_HUMMING_MOE_GEMM_TYPE="grouped_masked"))
        yield


def make_room(spec: Spec) -> None:
    """A layer and its loaders refer to each other, so earlier ones hold their memory until a collection."""
    if spec.experts * spec.hidden * spec.intermediate >= _LARGE:
        gc.collect()


def build(spec: Spec, tactic: Tactic, **more: Any) -> Any:
    """The MoERunner, with its weights still to be loaded. Call it under `loading`."""
    try:
        with process.device():
            return FusedMoEFactory(**_arguments(spec, tactic) | more)
    except (ValueError, NotImplementedError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise Refusal(reason or f"vLLM does not start with the back end {tactic.backend}") from error


def build_without_weights(spec: Spec, tactic: Tactic) -> Any:
    """Enough to learn what vLLM picks or refuses."""

    def shapes_only(*args: Any, **kwargs: Any) -> Any:
        with torch.device("meta"):
            return RoutedExperts(*args, **kwargs)

    with loading(server_config(spec, tactic), spec, tactic):
        return build(spec, tactic, routed_experts_cls=shapes_only)


def _arguments(spec: Spec, tactic: Tactic) -> dict[str, Any]:
    arguments = {
        "num_experts": spec.experts,
        "top_k": spec.top_k,
        "hidden_size": spec.hidden,
        "intermediate_size": spec.intermediate * spec.tensor_ranks,
        "params_dtype": spec.dtype,
        "quant_config": quantization_of(spec),
        "prefix": "model.layers.0.mlp.experts",
        "has_bias": spec.expert_bias,
        "apply_router_weight_on_input": spec.weight_on_input,
        "reduce_results": False,
        "tp_size": spec.ranks,
        "dp_size": 1,
        "pcp_size": 1,
        "moe_config_cls": batched.BatchedConfig if tactic.is_batched else None,
        **dict(spec.activation),
        **routing_arguments(spec),
    }
    if not spec.is_gated:
        arguments["ckpt_names"] = ("up_proj", "down_proj", None)
    if spec.scheme == "mxfp4_a8":
        arguments["qat_activation_key"] = kMxfp8Dynamic  # as DeepSeek-V4 asks for it
    if spec.routed_scale != 1:
        mode = moe_config.RoutedScaleMode.OUTPUT
        arguments |= {"routed_scaling_factor": spec.routed_scale, "routed_scale_mode": mode}
    return arguments
