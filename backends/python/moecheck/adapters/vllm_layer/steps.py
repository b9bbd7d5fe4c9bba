"""vLLM's kernels for the steps around the experts. Each is a tactic of its op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import deep_gemm_utils
from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT, is_deep_gemm_e8m0_used

from moecheck._declaration import Params, Tensors
from moecheck._formats import formats_of
from moecheck.adapters import _vllm_arithmetic
from moecheck.adapters._options import SWIGLU, activation_of, require
from moecheck.adapters._weights import require_native_fp8

_GROUP = 128
_MOST_ALIGNED_EXPERTS = 992  # it rounds them up to a warp, and has fewer than 1,024 threads for them
_ROUNDED_SILU = {"round": ["act_fn", "act"]}
_WIDE_SILU = {"round": [], "act_math": "g * (1 / (1 + expf(-a)))", "act_quant": "vllm_token"}


@dataclass(frozen=True)
class Step:
    accept: Callable[[Tensors, Params], None]
    run: Callable[[Tensors, Params], Any]
    arithmetic: Callable[[Params], dict[str, Any]] = lambda params: {}  # on Hopper


def offered(tensors: Tensors, params: Params) -> list[str]:
    names, refusals = [], []
    for name, step in STEPS[params["op"]].items():
        try:
            step.accept(tensors, params)
            names.append(name)
        except NotImplementedError as refusal:
            refusals.append(f"{name} {refusal}")
    require(names, "; ".join(refusals))
    return names


def chosen(tensors: Tensors, params: Params) -> Step:
    steps, name = STEPS[params["op"]], params["tactic"]
    require(name == "auto" or name in steps, f"vLLM's kernels for this op are {', '.join(steps)}")
    return steps[offered(tensors, params)[0] if name == "auto" else name]


def profile_of(tensors: Tensors, params: Params) -> dict[str, Any]:
    is_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
    return chosen(tensors, params).arithmetic(params) if is_hopper else {}


def _accept_align(tensors: Tensors, params: Params) -> None:
    require(params["experts"] <= _MOST_ALIGNED_EXPERTS, f"takes at most {_MOST_ALIGNED_EXPERTS} experts")


def _accept_local_align(tensors: Tensors, params: Params) -> None:
    _accept_align(tensors, params)
    require("expert_map" in tensors, "needs an expert map")


def _align(tensors: Tensors, params: Params, *, only_local: bool = False) -> Tensors:
    ids, block, experts = tensors["topk_ids"], params["alignment"], params["experts"]
    routes, blocks, count = moe_align_block_size(
        ids, block, experts, tensors.get("expert_map"), pad_sorted_ids=True, ignore_invalid_experts=only_local
    )
    # Its buffers may be longer or shorter than the op's, and either holds every entry in use.
    length = -(-(ids.numel() + min(ids.numel(), experts) * (block - 1)) // block)
    return {
        "padded_count": count,
        "sorted_routes": _resized(routes, length * block),
        "block_experts": _resized(blocks, length),
    }


def _resized(entries: torch.Tensor, length: int) -> torch.Tensor:
    missing = length - len(entries)
    return torch.nn.functional.pad(entries, (0, missing)) if missing > 0 else entries[:length]


def _require_silu(
    tensors: Tensors,
    params: Params,
    *,
    activations: tuple[str, ...],
    layouts: tuple[str, ...],
    groups: tuple[int, ...] = (_GROUP,),
) -> None:
    require(formats_of(params["scheme"]).activations == "fp8_block", "quantizes to FP8 in groups")
    require_native_fp8(params)
    group = params.get("group_size", _GROUP)
    whole = group in groups and tensors["z"].shape[-1] % (2 * group) == 0
    require(whole, f"takes whole groups of {' or '.join(map(str, groups))}")
    require(activation_of(params) in activations, f"does not take the activation {activation_of(params)}")
    require(params.get("scale_layout", "rows") in layouts, f"needs scale_layout={' or '.join(layouts)}")


def _accept_masked_silu(tensors: Tensors, params: Params) -> None:
    _require_silu(tensors, params, activations=("silu", "silu+limit"), layouts=("columns", "packed"))
    require(params.get("rows") == "masked" and params["dtype"] == "bf16", "takes masked rows in bf16")


def _masked_format(params: Params) -> Any:
    if params["scale_layout"] == "packed":
        return DeepGemmQuantScaleFMT.UE8M0
    is_rounded = is_deep_gemm_e8m0_used()
    return DeepGemmQuantScaleFMT.FLOAT32_CEIL_UE8M0 if is_rounded else DeepGemmQuantScaleFMT.FLOAT32


def _masked_silu(tensors: Tensors, params: Params) -> Tensors:
    codes, scales = batched_deep_gemm_moe.persistent_masked_m_silu_mul_quant(
        tensors["z"], tensors["counts"], quant_scale_fmt=_masked_format(params), clamp_limit=_limit(params)
    )
    return {"q": codes, "scale": scales.mT}


def _masked_silu_arithmetic(params: Params) -> dict[str, Any]:
    is_plain = _masked_format(params) == DeepGemmQuantScaleFMT.FLOAT32
    is_known = not is_plain and _vllm_arithmetic.keeps_limit(_limit(params), torch.bfloat16)
    return _ROUNDED_SILU | _vllm_arithmetic.masked_silu() if is_known else {}


def _accept_column_major_silu(tensors: Tensors, params: Params) -> None:
    _require_silu(tensors, params, activations=SWIGLU, layouts=("columns",))
    z = tensors["z"]
    require(z.dim() == 2 and len(z) % _GROUP == 0, f"takes a multiple of {_GROUP} rows, not masked")


def _column_major_silu(tensors: Tensors, params: Params) -> Tensors:
    codes, scales = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(
        tensors["z"],
        use_ue8m0=False,
        clamp_limit=_limit(params),
        alpha=float(params["alpha"]),
        beta=float(params["beta"]),
    )
    return {"q": codes, "scale": scales.mT}


def _column_major_arithmetic(params: Params) -> dict[str, Any]:
    is_known = _vllm_arithmetic.is_known_triton() and activation_of(params) == "silu"
    return _ROUNDED_SILU | _vllm_arithmetic.column_major_silu() if is_known else {}


def _accept_block_silu(tensors: Tensors, params: Params) -> None:
    _require_silu(tensors, params, activations=("silu",), layouts=("rows", "columns"), groups=(64, _GROUP))
    require(params.get("rows") != "masked", "takes no masked rows")


def _block_silu(tensors: Tensors, params: Params) -> Tensors:
    by_column = params.get("scale_layout") == "columns"
    codes, scales = _custom_ops.silu_and_mul_per_block_quant(
        tensors["z"], params.get("group_size", _GROUP), current_platform.fp8_dtype(), None, by_column
    )
    return {"q": codes, "scale": scales.mT if by_column else scales}


def _limit(params: Params) -> float | None:
    return float(params["limit"]) if "limit" in params else None


def _gather(tensors: Tensors, params: Params) -> torch.Tensor:
    y, ids = tensors["y"].flatten(0, -2), tensors["topk_ids"]
    out: torch.Tensor = y.new_empty((len(ids), y.shape[1]))
    deep_gemm_utils.ep_gather(y, ids, tensors["topk_weights"], tensors["route_rows"], None, out)
    return out


def _gather_arithmetic(params: Params) -> dict[str, Any]:
    return {"combine": "f32_fma", "round": ["out"]} if _vllm_arithmetic.is_known_triton() else {}


STEPS = {
    "align": {
        "moe_align": Step(_accept_align, _align),
        "moe_align_local": Step(
            _accept_local_align, lambda tensors, params: _align(tensors, params, only_local=True)
        ),
    },
    "activation_quantize": {
        "silu_masked": Step(_accept_masked_silu, _masked_silu, _masked_silu_arithmetic),
        "silu_colmajor": Step(_accept_column_major_silu, _column_major_silu, _column_major_arithmetic),
        "silu_per_block": Step(_accept_block_silu, _block_silu, lambda params: _WIDE_SILU),
    },
    "combine": {"ep_gather": Step(lambda tensors, params: None, _gather, _gather_arithmetic)},
}
