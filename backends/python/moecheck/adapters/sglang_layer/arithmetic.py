"""What a runner or its loader does that moecheck passes only once it is declared."""

import math
from typing import Any

import torch

from moecheck.adapters.sglang_layer.plan import Plan

_WIDE_ACTIVATIONS = {"x_quant": "none", "act_quant": "none"}
_SHALLOWEST_TILE = 64  # of Marlin and of Humming
_HUMMING_MOST_PARTS = 10


def profile_of(plan: Plan, tokens: int, routes_itself: bool) -> dict[str, Any] | None:
    """`routes_itself`: the kernel is given logits, and not routes."""
    if plan.runner.startswith("flashinfer_trtllm"):
        # Its own router rounds the weights to bf16. SGLang passes given ones as float32.
        return {"name": "flashinfer-trtllm", **({} if routes_itself else {"round": ["gemm2", "out"]})}
    if plan.runner == "aiter":
        return {"name": "aiter"}
    fields = {**_loader_steps(plan), **_narrow_sums(plan, tokens)}
    return {"name": f"sglang-layer-{plan.runner}", **fields} if fields else None


def _loader_steps(plan: Plan) -> dict[str, Any]:
    from sglang.srt.layers.deep_gemm_wrapper import DEEPGEMM_SCALE_UE8M0

    scheme, runner = plan.spec.scheme, plan.runner
    weights, activations = plan.spec.formats
    wide = {} if activations == "a16" else _WIDE_ACTIVATIONS
    is_blackwell = torch.cuda.get_device_capability()[0] >= 10
    if scheme == "fp8_block" and runner == "deep_gemm" and DEEPGEMM_SCALE_UE8M0:
        return {"w_quant": "deepgemm_ue8m0"}
    if (scheme, runner) in (("fp8_block", "humming"), ("int8_a16", "marlin")):
        return {"scale_dtype": "layer"}
    if weights == "nvfp4" and (runner == "marlin" or (runner == "humming" and not is_blackwell)):
        return {**wide, "scale_dtype": "layer"}
    if weights == "mxfp4":
        dequantizes = runner == "triton" and plan.method == "Mxfp4MoEMethod"
        if (
            dequantizes
            or runner in ("marlin", "humming")
            or (runner == "flashinfer_mxfp4" and not is_blackwell)
        ):
            return wide
    return {}


def _narrow_sums(plan: Plan, tokens: int) -> dict[str, Any]:
    """Thread blocks that share an output tile add their parts of its sum in 16 bits."""
    spec = plan.spec
    depths = {"gemm1": (spec.hidden, spec.intermediate), "gemm2": (spec.intermediate, spec.hidden)}
    if plan.runner == "humming":
        most = dict.fromkeys(depths, _HUMMING_MOST_PARTS)
    elif plan.runner == "marlin" and _marlin_uses_atomics(plan):
        most = {gemm: _marlin_parts(plan, tokens, columns) for gemm, (_, columns) in depths.items()}
    else:
        return {}
    parts = {
        gemm: min(most[gemm], math.ceil(depth / _SHALLOWEST_TILE)) for gemm, (depth, _) in depths.items()
    }
    return {gemm: {"splits": count, "narrow_splits": True} for gemm, count in parts.items() if count > 1}


def _marlin_uses_atomics(plan: Plan) -> bool:
    has_atomics = plan.spec.dtype == torch.float16 or torch.cuda.get_device_capability()[0] >= 9
    return has_atomics and not plan.spec.scheme.startswith("mx")


def _marlin_parts(plan: Plan, tokens: int, columns: int) -> int:
    """The most blocks that can meet in a tile. Up to four to a processor share tiles of up to 64 by 256."""
    spec = plan.spec
    blocks = 4 * torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    rows_of_tiles = 1 if spec.ep_size > 1 else max(1, math.ceil(tokens * spec.top_k / 64))
    return int(math.ceil(blocks / (rows_of_tiles * math.ceil(columns / 256))) + 1)
