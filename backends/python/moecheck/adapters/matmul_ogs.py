"""OpenAI's `triton_kernels.matmul_ogs`, which gathers the tokens, and weights and sums the routes, itself."""

from typing import Any

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters import _unfused, _vllm_steps
from moecheck.adapters._options import require
from moecheck.adapters._routes import Routes
from moecheck.adapters._weights import interleave_halves, with_fused_shared


def _accept(tensors: Tensors, params: Params) -> None:
    _unfused.require_unfused(tensors, params, ("bf16", "mxfp4_a16"), "expert_bias")
    if params["tactic"] == "vllm":
        _vllm_steps.require_vllm()
    if params["scheme"] == "mxfp4_a16":
        require(torch.cuda.get_device_capability()[0] == 9, "this adapter lays MXFP4 out only for Hopper")
        fits = params["hidden"] % 64 == params["intermediate"] % 64 == 0
        require(fits, "its MXFP4 layout needs sizes that are multiples of 64")


def _swizzled(codes: torch.Tensor, scales: torch.Tensor) -> tuple[Any, Any]:
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    # The kernel loads scales four at a time, without a mask. vLLM pads them in the same way.
    scales = torch.nn.functional.pad(scales, (0, -scales.shape[2] % 4))
    # The layout for 8 warps needs tiles of 256 rows, which the library picks only above 128 rows.
    warps = 8 if codes.shape[1] > 128 else 4
    return (
        convert_layout(wrap_torch_tensor(codes.mT, dtype=FP4), HopperMXValueLayout, mx_axis=1),
        convert_layout(wrap_torch_tensor(scales.mT), HopperMXScaleLayout, mx_axis=1, num_warps=warps),
    )


def _prepare(weights: Tensors, params: Params) -> Tensors:
    ready = with_fused_shared(weights, params)
    for name in {"w13", "w13_scale", "b13"} & ready.keys():
        ready[name] = interleave_halves(ready[name])
    for name in ("w13", "w2"):
        if params["scheme"] == "bf16":
            ready[name] = ready[name].mT
        else:
            ready[name], ready[f"{name}_scale"] = _swizzled(ready[name], ready[f"{name}_scale"])
    return ready


def _fused_swiglu(params: Params) -> Any:
    """The default tactic has only the library's, which always adds 1 to up."""
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation
    from triton_kernels.swiglu import swiglu_fn

    if params["tactic"] == "vllm":
        from moecheck.adapters._ogs_swiglu import swiglu

        limit = float(params["limit"]) if "limit" in params else None
        specs = FnSpecs("any_swiglu", swiglu, ("alpha", "beta", "limit"))
        return FusedActivation(specs, (float(params["alpha"]), float(params["beta"]), limit), 2)
    if params["beta"] != 1:
        return None
    specs = FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"))
    return FusedActivation(specs, (float(params["alpha"]), float(params.get("limit", "inf"))), 2)


def _sorted(routes: Routes, params: Params) -> tuple[_unfused.RouteOrder, torch.Tensor]:
    """With the routes of each expert. The library's own sort cannot hold a repeated id."""
    if params["tactic"] != "vllm":
        rows = _unfused.sort_routes(routes, block=1)
        return rows, rows.counts
    order = _vllm_steps.sort_routes(routes, block=1)
    experts = order.expert_of_row
    if routes.has_gaps:
        experts = torch.where(experts < 0, routes.experts, experts)
    each = torch.arange(routes.experts + 1, dtype=experts.dtype, device=experts.device)
    return order, torch.searchsorted(experts, each, out_int32=True).diff()


@backend(
    name="matmul-ogs",
    requires=["triton_kernels.matmul_ogs"],
    device="cuda",
    accept=_accept,
    prepare=_prepare,
    tactics=["default", "vllm"],
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> Any:
    from triton_kernels.matmul_ogs import PrecisionConfig, matmul_ogs
    from triton_kernels.routing import GatherIndx, RoutingData, ScatterIndx, compute_expt_data

    x, routes = tensors["x"], _unfused.local_routes(tensors, params)
    if len(x) == 0:
        return torch.empty_like(x)
    rows, counts = _sorted(routes, params)
    weights = routes.weights.flatten()[rows.route_of_row.clamp(min=0)]
    tiles = compute_expt_data(counts, routes.experts, len(weights))
    routing = RoutingData(weights, counts, routes.experts, routes.ids.shape[1], tiles)
    fused = _fused_swiglu(params)
    h = matmul_ogs(
        x,
        tensors["w13"],
        tensors.get("b13"),
        routing,
        gather_indx=GatherIndx(src_indx=rows.route_of_row, dst_indx=rows.row_of_route),
        precision_config=PrecisionConfig(weight_scale=tensors.get("w13_scale")),
        fused_activation=fused,
    )
    return matmul_ogs(
        _unfused.swiglu(h[:, 0::2], h[:, 1::2], params) if fused is None else h,
        tensors["w2"],
        tensors.get("b2"),
        routing,
        scatter_indx=ScatterIndx(src_indx=rows.row_of_route, dst_indx=rows.route_of_row),
        precision_config=PrecisionConfig(weight_scale=tensors.get("w2_scale")),
        gammas=weights,
    )
