"""DeepGEMM's grouped GEMMs in the contiguous layout, with torch's ops or vLLM's kernels between them."""

import importlib.util

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters import _unfused
from moecheck.adapters._options import require
from moecheck.adapters._routes import Routes
from moecheck.adapters._weights import as_loaded

# bf16 rows, or FP8 codes and their scales.
_Operand = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def _accept(tensors: Tensors, params: Params) -> None:
    _unfused.require_unfused(tensors, params, ("bf16", "fp8_block"))
    scheme, major = params["scheme"], torch.cuda.get_device_capability()[0]
    require(major in (9, 10), "it needs compute capability 9 or 10")
    require(scheme == "bf16" or major == 9, "it takes float32 block scales only on Hopper")
    # Its bf16 kernel asserts whole tiles of 64 along the sum.
    multiple = 64 if scheme == "bf16" else 128
    fits = params["hidden"] % multiple == params["intermediate"] % multiple == 0
    require(fits, f"{scheme} needs sizes that are multiples of {multiple}")
    if params["tactic"] == "vllm":
        require(scheme == "fp8_block", "vLLM's DeepGemmExperts takes no bf16 weights")
        require(
            importlib.util.find_spec("vllm"), "this tactic runs vLLM's kernels, and vllm is not installed"
        )


def _gemm(rows: _Operand, tensors: Tensors, name: str, expert_of_row: torch.Tensor) -> torch.Tensor:
    import deep_gemm

    weights = tensors[name]
    out: torch.Tensor = tensors["x"].new_empty((len(expert_of_row), weights.shape[1]))
    # By default it compiles a kernel for each shape of weights, which takes seconds each time.
    if weights.dtype == torch.bfloat16:
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(rows, weights, out, expert_of_row, compiled_dims="")
    else:
        codes, scales = rows if isinstance(rows, tuple) else _unfused.quantize_groups(rows)
        if scales.stride() != (1, len(scales)):  # as its kernel reads them
            scales = scales.new_empty(scales.shape[::-1]).t().copy_(scales)
        operands = (codes, scales), (weights, tensors[f"{name}_scale"])
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands, out, expert_of_row, compiled_dims="")
    return out


def _token_of_row(rows: _unfused.SortedRoutes, routes: Routes) -> torch.Tensor:
    """Rows of padding repeat the first token. No route reads their results."""
    return rows.route_of_row.clamp(min=0) // routes.ids.shape[1]


def _with_torch(
    tensors: Tensors, params: Params, routes: Routes, rows: _unfused.SortedRoutes
) -> torch.Tensor:
    gathered = tensors["x"][_token_of_row(rows, routes)]
    gate, up = _gemm(gathered, tensors, "w13", rows.expert_of_row).chunk(2, dim=1)
    y = _gemm(_unfused.swiglu(gate, up, params), tensors, "w2", rows.expert_of_row)
    return _unfused.combine(y[rows.row_of_route.clamp(min=0)], routes)


def _with_vllm(tensors: Tensors, params: Params, routes: Routes, rows: _unfused.SortedRoutes) -> torch.Tensor:
    """The arithmetic of vLLM's `DeepGemmExperts` on Hopper, under VLLM_USE_DEEP_GEMM_E8M0=0."""
    from vllm.model_executor.layers.fused_moe.deep_gemm_utils import ep_gather
    from vllm.model_executor.layers.quantization.utils.fp8_utils import (
        per_token_group_quant_fp8,
        silu_mul_per_token_group_quant_fp8_colmajor,
    )

    # A strided x would go to another quantizer, which rounds differently.
    x, tokens = tensors["x"].contiguous(), _token_of_row(rows, routes)
    codes, scales = per_token_group_quant_fp8(x, 128, use_ue8m0=False)
    gathered = codes.view(torch.uint8)[tokens].view(codes.dtype), scales[tokens]
    h = silu_mul_per_token_group_quant_fp8_colmajor(
        _gemm(gathered, tensors, "w13", rows.expert_of_row),
        use_ue8m0=False,
        clamp_limit=float(params["limit"]) if "limit" in params else None,
        alpha=float(params["alpha"]),
        beta=float(params["beta"]),
    )
    y, out = _gemm(h, tensors, "w2", rows.expert_of_row), torch.empty_like(x)
    # It takes the slots of a token to be adjacent, whatever the strides say.
    slots = (
        part.contiguous() for part in (routes.ids, routes.weights, rows.row_of_route.view_as(routes.ids))
    )
    ep_gather(y, *slots, expert_map=None, output_tensor=out)
    return out


@backend(
    name="deepgemm",
    requires=["deep_gemm"],
    device="cuda",
    accept=_accept,
    prepare=as_loaded,
    tactics=["default", "vllm"],
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> torch.Tensor:
    import deep_gemm

    x, routes = tensors["x"], _unfused.local_routes(tensors, params)
    if len(x) == 0:
        return torch.empty_like(x)
    rows = _unfused.sort_routes(routes, deep_gemm.get_mk_alignment_for_contiguous_layout())
    layer = _with_vllm if params["tactic"] == "vllm" else _with_torch
    return layer(tensors, params, routes, rows)
