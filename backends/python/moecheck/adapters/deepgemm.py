"""DeepGEMM's grouped GEMMs, contiguous and masked, with torch's ops or vLLM's kernels between them."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters import _rows, _unfused, _vllm_arithmetic, _vllm_steps
from moecheck.adapters._options import activation_of, require
from moecheck.adapters._rows import Rows
from moecheck.adapters._weights import as_loaded

_VLLMS_COPY = "vllm.third_party.deep_gemm"
_LARGE = 1 << 26  # weights in one projection of all experts

# Multiplies each row by its expert's matrix in the weight of that name.
_Gemm = Callable[[Rows, str], torch.Tensor]


def _package() -> str:
    is_only_in_vllm = not importlib.util.find_spec("deep_gemm") and importlib.util.find_spec("vllm")
    return _VLLMS_COPY if is_only_in_vllm else "deep_gemm"


def _library() -> Any:
    return importlib.import_module(_package())


def _accept(tensors: Tensors, params: Params) -> None:
    is_grouped = params["op"] == "experts"
    require(is_grouped or not params.get("quantized_x"), "it takes codes and scales only as grouped rows")
    layer = _rows.as_layer(tensors, params) if is_grouped else (tensors, params)
    _unfused.require_unfused(*layer, ("bf16", "fp8_block"))
    scheme, major = params["scheme"], torch.cuda.get_device_capability()[0]
    require(major in (9, 10), "it needs compute capability 9 or 10")
    require(scheme == "bf16" or major == 9, "it takes float32 block scales only on Hopper")
    # Its bf16 kernel asserts whole tiles of 64 along the sum.
    multiple = 64 if scheme == "bf16" else 128
    fits = params["hidden"] % multiple == params["intermediate"] % multiple == 0
    require(fits, f"{scheme} needs sizes that are multiples of {multiple}")
    if params["tactic"] == "vllm":
        _vllm_steps.require_vllm()
        is_plain_layer = not is_grouped and activation_of(params) == "silu"
        require(
            scheme == "fp8_block" or is_plain_layer, "in bf16 this tactic takes only layers with plain SiLU"
        )
    if is_grouped:
        _accept_rows(params)


def _accept_rows(params: Params) -> None:
    require(params.get("scale_layout") != "packed", "it takes packed scales only on Blackwell")
    if params["rows"] == "contiguous":
        tile = _library().get_mk_alignment_for_contiguous_layout()
        require(params["alignment"] % tile == 0, f"each expert's rows must start at a multiple of {tile}")
    elif params["tactic"] == "vllm":
        is_plain = activation_of(params) in ("silu", "silu+limit")
        require(is_plain, "vLLM's kernel for masked rows has neither alpha nor beta")


def _profile(tensors: Tensors, params: Params) -> dict[str, Any] | None:
    """Complete for grouped rows on Hopper. A layer's last sum is torch's or Triton's, so it stays open."""
    if params["op"] != "experts" or torch.cuda.get_device_capability()[0] != 9:
        return None
    if params["scheme"] == "bf16":
        fields: dict[str, Any] = {
            "unit": "sm90",
            "scaling": "none",
            "x_quant": "default",
            "act_quant": "default",
        }
    else:
        fields = {"unit": "sm90_wgmma_fp8", "scaling": "block_product"}
        fields |= {"x_quant": "vllm_group", "act_quant": "vllm_group"}
    fields |= {"act_math": "g * (1 / (1 + expf(-a)))", "round": ["gemm1", "act", "gemm2", "out"]}
    if params["tactic"] == "vllm":
        if not _vllm_arithmetic.keeps_limit(params.get("limit"), torch.bfloat16):
            return None
        fields["x_quant"] = _vllm_arithmetic.group_quantizer(power_of_two=False)
        fields["round"] = [*fields["round"], "act_fn"]
        if params["rows"] == "masked":
            fields |= _vllm_arithmetic.masked_silu()
        elif _vllm_arithmetic.is_known_triton() and (params["alpha"], params["beta"]) == (1, 0):
            fields |= _vllm_arithmetic.column_major_silu()
        else:
            return None
    return {"name": "deepgemm-adapter", "epilogue": [], **fields}


def _operands(rows: Rows, tensors: Tensors, name: str) -> tuple[Any, Any, torch.Tensor]:
    weights = tensors[name]
    out = weights.new_empty((*rows.values.shape[:-1], weights.shape[1]), dtype=torch.bfloat16)
    if rows.scales is None:
        return rows.values, weights, out
    return (rows.values, rows.scales), (weights, tensors[f"{name}_scale"]), out


def _compiled_dims(weights: torch.Tensor) -> str:
    """By default it compiles a kernel for each shape of weights. Small ones share, to save time."""
    return "nk" if weights.numel() >= _LARGE else ""


def _contiguous(rows: Rows, name: str, *, tensors: Tensors, row_experts: torch.Tensor) -> torch.Tensor:
    library, (a, b, out) = _library(), _operands(rows, tensors, name)
    is_wide = rows.scales is None
    gemm = library.m_grouped_bf16_gemm_nt_contiguous if is_wide else library.m_grouped_fp8_gemm_nt_contiguous
    gemm(a, b, out, row_experts, compiled_dims=_compiled_dims(tensors[name]))
    return out


def _masked(rows: Rows, name: str, *, tensors: Tensors, expected_rows: int) -> torch.Tensor:
    library, (a, b, out) = _library(), _operands(rows, tensors, name)
    is_wide = rows.scales is None
    gemm = library.m_grouped_bf16_gemm_nt_masked if is_wide else library.m_grouped_fp8_gemm_nt_masked
    gemm(a, b, out, tensors["counts"], max(expected_rows, 1), compiled_dims=_compiled_dims(tensors[name]))
    return out


def _quantized(x: torch.Tensor, params: Params) -> Rows:
    if params["scheme"] == "bf16":
        return Rows(x)
    steps = _vllm_steps if params["tactic"] == "vllm" else _unfused
    return Rows(*steps.quantize_groups(x))


def _activated(z: torch.Tensor, tensors: Tensors, params: Params) -> Rows:
    """vLLM's kernels are those of its `DeepGemmExperts` with float32 scales, and of its batched class."""
    if params["tactic"] != "vllm":
        gate, up = z.chunk(2, dim=-1)
        return _quantized(_unfused.swiglu(gate, up, params), params)
    if params["scheme"] == "bf16":
        return Rows(_vllm_steps.silu_and_mul(z))
    limit = float(params["limit"]) if "limit" in params else None
    if params.get("rows") == "masked":
        from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe as batched

        form = batched.DeepGemmQuantScaleFMT.FLOAT32_CEIL_UE8M0
        fused = batched.persistent_masked_m_silu_mul_quant
        return Rows(*fused(z, tensors["counts"], quant_scale_fmt=form, clamp_limit=limit))
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    constants = {"clamp_limit": limit, "alpha": float(params["alpha"]), "beta": float(params["beta"])}
    return Rows(*fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(z, use_ue8m0=False, **constants))


def _experts(rows: Rows, gemm: _Gemm, tensors: Tensors, params: Params) -> torch.Tensor:
    return gemm(_activated(gemm(rows, "w13"), tensors, params), "w2")


def _on_grouped_rows(tensors: Tensors, params: Params) -> torch.Tensor:
    rows = _rows.rows_of(tensors, params)
    if rows.values.numel() == 0:
        return rows.values.new_empty(rows.values.shape, dtype=torch.bfloat16)
    if rows.scales is None:
        rows = _quantized(rows.values, params)
    if params["rows"] == "contiguous":
        gemm = functools.partial(_contiguous, tensors=tensors, row_experts=tensors["row_experts"])
        return _experts(rows, gemm, tensors, params)
    gemm = functools.partial(_masked, tensors=tensors, expected_rows=params["expected_rows"])
    return _experts(rows.in_whole_tiles(), gemm, tensors, params)[:, : rows.values.shape[1]]


def _layer(tensors: Tensors, params: Params) -> torch.Tensor:
    x, routes = tensors["x"], _unfused.local_routes(tensors, params)
    if len(x) == 0:
        return torch.empty_like(x)
    steps = _vllm_steps if params["tactic"] == "vllm" else _unfused
    order = steps.sort_routes(routes, _library().get_mk_alignment_for_contiguous_layout())
    # Rows of padding repeat the first token. No route reads their results.
    rows = _quantized(x, params).picked(order.route_of_row.clamp(min=0) // routes.ids.shape[1])
    gemm = functools.partial(_contiguous, tensors=tensors, row_experts=order.expert_of_row)
    y = _experts(rows, gemm, tensors, params)
    if params["tactic"] == "vllm":
        return _vllm_steps.combine(y, routes, order)
    return _unfused.combine(y[order.row_of_route.clamp(min=0)], routes)


@backend(
    name="deepgemm",
    requires=[_package()],
    device="cuda",
    features=_rows.FEATURES,
    accept=_accept,
    profile=_profile,
    prepare=as_loaded,
    tactics=["default", "vllm"],
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> torch.Tensor:
    return _on_grouped_rows(tensors, params) if params["op"] == "experts" else _layer(tensors, params)
