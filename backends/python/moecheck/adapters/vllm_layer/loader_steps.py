"""What vLLM does to a checkpoint and its scheme, as a profile. It is read from a layer loaded with ones."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from moecheck.adapters._options import require
from moecheck.adapters._weights import FP8_SCHEMES
from moecheck.adapters.vllm_layer import humming_tiles
from moecheck.adapters.vllm_layer.building import Tactic, build, loading, server_config
from moecheck.adapters.vllm_layer.layer import experts_of, finish_loading
from moecheck.adapters.vllm_layer.spec import Spec

# vLLM's names for the schemes' activations, where they are no torch dtype.
_NAMED_ACTIVATIONS = {"mxfp8": "mxfp8", "mxfp4_a8": "mxfp8", "mxfp4": "mxfp4", "nvfp4": "nvfp4"}
_QUANTIZED_ACTIVATIONS = (*FP8_SCHEMES, "int8", *_NAMED_ACTIVATIONS)


@dataclass(frozen=True)
class _Loaded:
    steps: dict[str, Any]
    other_activations: str | None  # how it quantizes them, if that is no part of the scheme
    humming_gemms: dict[str, humming_tiles.Gemm]
    local_experts: int


def profile_of(spec: Spec, tactic: Tactic, tokens: int) -> dict[str, Any] | None:
    loaded = _load(spec, tactic)
    other = loaded.other_activations
    require(other is None, f"vLLM runs these weights with {other} activations, which is another scheme")
    fields = dict(loaded.steps)
    routes = math.ceil(tokens * spec.top_k * loaded.local_experts / spec.experts)
    for name, gemm in loaded.humming_gemms.items():
        if splits := humming_tiles.stream_k(gemm, routes):
            fields[name] = splits
    return {"name": "vllm-layer", **fields} if fields else None


@functools.cache
def _load(spec: Spec, tactic: Tactic) -> _Loaded:
    with loading(server_config(spec, tactic), spec, tactic):
        runner = build(spec, tactic)
        for parameter in runner.routed_experts.parameters():
            parameter.data.fill_(127 if parameter.dtype == torch.uint8 else 1)  # 127 is 1 in e8m0
        finish_loading(runner)
    experts, local = experts_of(runner), runner.moe_config.num_local_experts
    if experts is None:
        return _Loaded({}, None, {}, local)
    activations = _activations(experts)
    steps = _weight_steps(spec, experts)
    if activations is None and spec.scheme in _QUANTIZED_ACTIVATIONS:
        steps |= {"x_quant": "none", "act_quant": "none"}
    is_own = activations in (None, _NAMED_ACTIVATIONS.get(spec.scheme)) or spec.scheme in (
        *FP8_SCHEMES,
        "int8",
    )
    return _Loaded(steps, None if is_own else str(activations), humming_tiles.gemms_of(experts), local)


def _activations(experts: Any) -> Any:
    """What it quantizes them to, or None. Marlin may round them to MXFP8 and widen them again."""
    return "mxfp8" if getattr(experts, "emulate_mxfp8_activations", False) else experts.quant_dtype


def _weight_steps(spec: Spec, experts: Any) -> dict[str, Any]:
    if spec.scheme not in (*FP8_SCHEMES, "int8"):
        return {}
    as_for_deepgemm = getattr(experts, "prepare_fp8_weights", None) is DeepGemmExperts.prepare_fp8_weights
    if spec.scheme == "fp8_block" and as_for_deepgemm and is_deep_gemm_e8m0_used():
        return {"w_quant": "deepgemm_ue8m0"}
    scales = (experts.w1_scale, experts.w2_scale)
    is_rounded = any(scale is not None and scale.dtype == spec.dtype for scale in scales)
    return {"scale_dtype": "layer"} if is_rounded else {}
