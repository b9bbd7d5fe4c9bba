"""DeepGEMM's grouped GEMMs in the contiguous layout, with torch's ops between them."""

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters import _unfused
from moecheck.adapters._options import require
from moecheck.adapters._weights import as_loaded


def _accept(tensors: Tensors, params: Params) -> None:
    _unfused.require_unfused(tensors, params, ("bf16", "fp8_block"))
    scheme, major = params["scheme"], torch.cuda.get_device_capability()[0]
    require(major in (9, 10), "it needs compute capability 9 or 10")
    require(scheme == "bf16" or major == 9, "it takes float32 block scales only on Hopper")
    # Its bf16 kernel asserts whole tiles of 64 along the sum.
    multiple = 64 if scheme == "bf16" else 128
    fits = params["hidden"] % multiple == params["intermediate"] % multiple == 0
    require(fits, f"{scheme} needs sizes that are multiples of {multiple}")


def _gemm(rows: torch.Tensor, tensors: Tensors, name: str, expert_of_row: torch.Tensor) -> torch.Tensor:
    import deep_gemm

    weights = tensors[name]
    out = rows.new_empty((len(rows), weights.shape[1]))
    # By default it compiles a kernel for each shape of weights, which takes seconds each time.
    if weights.dtype == torch.bfloat16:
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(rows, weights, out, expert_of_row, compiled_dims="")
    else:
        codes, scales = _unfused.quantize_groups(rows)
        by_column = scales.new_empty(scales.shape[::-1]).t().copy_(scales)  # as its kernel reads them
        operands = (codes, by_column), (weights, tensors[f"{name}_scale"])
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands, out, expert_of_row, compiled_dims="")
    return out


@backend(name="deepgemm", requires=["deep_gemm"], device="cuda", accept=_accept, prepare=as_loaded, stages=[])
def moe(tensors: Tensors, params: Params) -> torch.Tensor:
    import deep_gemm

    x, routes = tensors["x"], _unfused.local_routes(tensors, params)
    if len(x) == 0:
        return torch.empty_like(x)
    rows = _unfused.sort_routes(routes, deep_gemm.get_mk_alignment_for_contiguous_layout())
    # Rows of padding repeat the first token. No route reads their results.
    gathered = x[rows.route_of_row.clamp(min=0) // routes.ids.shape[1]]
    gate, up = _gemm(gathered, tensors, "w13", rows.expert_of_row).chunk(2, dim=1)
    y = _gemm(_unfused.swiglu(gate, up, params), tensors, "w2", rows.expert_of_row)
    return _unfused.combine(y[rows.row_of_route.clamp(min=0)], routes)
