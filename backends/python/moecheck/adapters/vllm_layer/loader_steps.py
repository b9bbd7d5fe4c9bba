"""What vLLM does to a checkpoint and its scheme, as a profile. It is read from a layer loaded with ones."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import CutlassExpertsW4A8Fp8
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from moecheck.adapters._options import require
from moecheck.adapters._weights import FP8_SCHEMES
from moecheck.adapters.vllm_layer import humming_tiles
from moecheck.adapters.vllm_layer.building import Tactic, build, loading, make_room, server_config
from moecheck.adapters.vllm_layer.grouped import Traits
from moecheck.adapters.vllm_layer.layer import experts_of, finish_loading
from moecheck.adapters.vllm_layer.quantization import environment_of
from moecheck.adapters.vllm_layer.spec import Spec

# The formats of activations that have each element, by vLLM's and Humming's names for it.
_FORMATS_OF_ELEMENT = {
    **dict.fromkeys(
        ("torch.float8_e4m3fn", "torch.float8_e4m3fnuz", "float8e4m3"),
        ("fp8_tensor", "fp8_token", "fp8_block"),
    ),
    **dict.fromkeys(("torch.int8", "int8"), ("int8",)),
    "mxfp8": ("mxfp8",),
    "mxfp4": ("mxfp4",),
    "nvfp4": ("nvfp4", "nvfp4_token"),
}


@dataclass(frozen=True)
class Loaded:
    traits: Traits
    steps: dict[str, Any]
    refusal: str | None
    humming_gemms: dict[str, humming_tiles.Gemm]
    local_experts: int


def fields_of(spec: Spec, tactic: Tactic, tokens: int) -> dict[str, Any]:
    layer = loaded(spec, tactic)
    require(layer.refusal is None, str(layer.refusal))
    fields = dict(layer.steps)
    routes = math.ceil(tokens * spec.top_k * layer.local_experts / spec.experts)
    for name, gemm in layer.humming_gemms.items():
        if splits := humming_tiles.stream_k(gemm, routes):
            fields[name] = splits
    return fields


@functools.cache
def loaded(spec: Spec, tactic: Tactic) -> Loaded:
    make_room(spec)
    with loading(server_config(spec, tactic), spec, tactic):
        runner = build(spec, tactic)
        for parameter in runner.routed_experts.parameters():
            parameter.data.fill_(127 if parameter.dtype == torch.uint8 else 1)  # 127 is 1 in e8m0
        finish_loading(runner)
    experts, local = experts_of(runner), runner.moe_config.num_local_experts
    if experts is None:
        return Loaded(Traits(type(runner.routed_experts.quant_method).__name__), {}, None, {}, local)
    steps = _weight_steps(spec, experts)
    if _activations(experts) is None and spec.formats.activations != "a16":
        steps |= {"x_quant": "none", "act_quant": "none"}
    traits = Traits.of(experts) if tactic.is_batched else Traits(type(experts).__name__)
    return Loaded(traits, steps, _refusal(spec, experts), humming_tiles.gemms_of(experts), local)


def _refusal(spec: Spec, experts: Any) -> str | None:
    activations, wanted = _activations(experts), spec.formats.activations
    if activations is None:
        # A setting that asks one back end for narrow activations is not addressed to the others.
        return "this back end leaves the activations wide, as in int4_a16" if environment_of(spec) else None
    if wanted not in _FORMATS_OF_ELEMENT.get(str(activations), ()):
        return f"vLLM runs these weights with {activations} activations, which is another scheme"
    if wanted == "fp8_block" and spec.hidden % (experts.block_shape or [1])[-1] != 0:
        return "its quantizer takes whole groups of a row"  # and asserts so, but only in a call
    return None


def _activations(experts: Any) -> Any:
    """What it quantizes them to, or None. Marlin may round them to MXFP8 and widen them again."""
    return "mxfp8" if getattr(experts, "emulate_mxfp8_activations", False) else experts.quant_dtype


def _weight_steps(spec: Spec, experts: Any) -> dict[str, Any]:
    if isinstance(experts, CutlassExpertsW4A8Fp8):
        return {"w_quant": "fp8_table"}
    if spec.formats.weights not in (*FP8_SCHEMES, "int8"):
        return {}
    as_for_deepgemm = getattr(experts, "prepare_fp8_weights", None) is DeepGemmExperts.prepare_fp8_weights
    if spec.scheme == "fp8_block" and as_for_deepgemm and is_deep_gemm_e8m0_used():
        return {"w_quant": "deepgemm_ue8m0"}
    scales = (experts.w1_scale, experts.w2_scale)
    is_rounded = any(scale is not None and scale.dtype == spec.dtype for scale in scales)
    return {"scale_dtype": "layer"} if is_rounded else {}
