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
from moecheck.adapters.vllm_layer.building import Tactic, build, loading, make_room, server_config
from moecheck.adapters.vllm_layer.layer import experts_of, finish_loading
from moecheck.adapters.vllm_layer.spec import Spec

# vLLM's names for the schemes' activations, where they are no torch dtype.
_NAMED_ACTIVATIONS = {"mxfp8": "mxfp8", "mxfp4_a8": "mxfp8", "mxfp4": "mxfp4", "nvfp4": "nvfp4"}
_QUANTIZED_ACTIVATIONS = (*FP8_SCHEMES, "int8", *_NAMED_ACTIVATIONS)


@dataclass(frozen=True)
class _Loaded:
    steps: dict[str, Any]
    refusal: str | None
    humming_gemms: dict[str, humming_tiles.Gemm]
    local_experts: int


def profile_of(spec: Spec, tactic: Tactic, tokens: int) -> dict[str, Any] | None:
    loaded = _load(spec, tactic)
    require(loaded.refusal is None, str(loaded.refusal))
    fields = dict(loaded.steps)
    routes = math.ceil(tokens * spec.top_k * loaded.local_experts / spec.experts)
    for name, gemm in loaded.humming_gemms.items():
        if splits := humming_tiles.stream_k(gemm, routes):
            fields[name] = splits
    return {"name": "vllm-layer", **fields} if fields else None


@functools.cache
def _load(spec: Spec, tactic: Tactic) -> _Loaded:
    make_room(spec)
    with loading(server_config(spec, tactic), spec, tactic):
        runner = build(spec, tactic)
        for parameter in runner.routed_experts.parameters():
            parameter.data.fill_(127 if parameter.dtype == torch.uint8 else 1)  # 127 is 1 in e8m0
        finish_loading(runner)
    experts, local = experts_of(runner), runner.moe_config.num_local_experts
    if experts is None:
        return _Loaded({}, None, {}, local)
    steps = _weight_steps(spec, experts)
    if _activations(experts) is None and spec.scheme in _QUANTIZED_ACTIVATIONS:
        steps |= {"x_quant": "none", "act_quant": "none"}
    return _Loaded(steps, _refusal(spec, experts), humming_tiles.gemms_of(experts), local)


def _refusal(spec: Spec, experts: Any) -> str | None:
    activations = _activations(experts)
    if activations is None:
        return None
    if spec.scheme == "fp8_block" and spec.hidden % (experts.block_shape or [1])[-1] != 0:
        return "its quantizer takes whole groups of a row"  # and asserts so, but only in a call
    if spec.scheme not in (*FP8_SCHEMES, "int8") and activations != _NAMED_ACTIVATIONS.get(spec.scheme):
        return f"vLLM runs these weights with {activations} activations, which is another scheme"
    return None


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
