"""Humming's indexed GEMMs, with torch's ops between them."""

import math
from typing import Any

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters import _unfused
from moecheck.adapters._options import require
from moecheck.adapters._routes import FLOATS, Routes
from moecheck.adapters._weights import with_fused_shared

_SCHEMES = ("fp8_block", "mxfp4_a16", "int4_a16")
_BIASES = {"w13": "b13", "w2": "b2"}
_MOST_SPLITS = 10  # kMaxSlices in its scheduler


def _accept(tensors: Tensors, params: Params) -> None:
    _unfused.require_unfused(tensors, params, _SCHEMES, "dtype=fp16", "zero_points", "expert_bias")
    if params["scheme"] == "fp8_block":
        require(torch.cuda.get_device_capability() >= (8, 9), "FP8 needs compute capability 8.9")
        require(params["hidden"] % 128 == params["intermediate"] % 128 == 0, "it takes whole blocks of 128")
    if params["scheme"] == "int4_a16":
        group = params["group_size"]
        require(group >= 16 and group.bit_count() == 1, "its groups are powers of two, from 16")


def _weight_schema(tensors: Tensors, params: Params) -> Any:
    """Humming's own description of the weights.

    Its loader for FP8 checkpoints, `Fp8WeightSchema.convert_humming`, would round the block scales to the
    layer's dtype. Described like this, they stay float32.
    """
    from humming.schema import HummingWeightSchema

    if params["scheme"] == "fp8_block":
        return HummingWeightSchema(
            b_dtype="float8e4m3", weight_scale_group_size=128, weight_scale_group_size_n=128
        )
    if params["scheme"] == "mxfp4_a16":
        return HummingWeightSchema(b_dtype="float4e2m1", bs_dtype="float8e8m0", weight_scale_group_size=32)
    return HummingWeightSchema(
        b_dtype="uint4", weight_scale_group_size=params["group_size"], has_zero_point="w2_zero" in tensors
    )


def _layer_config(tensors: Tensors, params: Params, name: str) -> Any:
    from humming.schema import HummingInputSchema
    from humming.transform import prepare_layer_config

    is_fp8 = params["scheme"] == "fp8_block"
    return prepare_layer_config(
        shape_n=tensors[name].shape[1],
        shape_k=params["hidden" if name == "w13" else "intermediate"],
        weight_schema=_weight_schema(tensors, params),
        input_schema=HummingInputSchema(a_dtype="float8e4m3", input_scale_group_size=128) if is_fp8 else None,
        num_experts=len(tensors[name]) + bool(params.get("shared_fused")),
        pad_n_to_multiple=256,  # as vLLM pads
        pad_k_to_multiple=128,
        has_bias=_BIASES[name] in tensors,
        torch_dtype=FLOATS[params["dtype"]],
    )


def _mode(params: Params) -> dict[str, Any]:
    return {"gemm_type": "indexed", "use_batch_invariant": params["tactic"] == "batch-invariant"}


def _tuning(config: Any, params: Params, tokens: int) -> Any:
    """Humming's tiles for this many routes, rounded up to a power of four, since each choice is compiled.

    Left to itself, it would compile the tiles of every batch size at the first call.
    """
    from humming.tune import get_heuristics_config

    slots = params["top_k"] + bool(params.get("shared_fused"))
    routes = max(tokens * slots // params.get("ep_size", 1), 1)
    rounded = 4 ** (((routes - 1).bit_length() + 1) // 2)
    return get_heuristics_config(config, shape_m=rounded, **_mode(params))


def _schedule(tuning: Any, tiles: int, params: Params) -> str:
    """The rules of its scheduler on Hopper, for a GEMM that is so many tiles deep."""
    processors = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    blocks = (tuning.get("num_sms") or processors) * tuning.get("num_ctas_per_sm", 1)
    m, n, k = tuning["block_shape"]
    group = {"fp8_block": 128, "mxfp4_a16": 32}.get(params["scheme"]) or params["group_size"]
    fields = {
        "m": m,
        "n": n,
        "k": k,
        "blocks": blocks,
        "raster": tuning.get("raster_group_m") or 1,
        "short_wave": blocks // 10,
        "least": max(2, math.ceil((tiles - 1) / (_MOST_SPLITS - 1))),
        "multiple": max(group // k, 1),
    }
    return "/".join(f"{name}={value}" for name, value in fields.items())


def _profile(tensors: Tensors, params: Params) -> dict[str, Any] | None:
    """Stream-K may cut a sum after any tile, and adds the parts in the layer's dtype."""
    if params["tactic"] == "batch-invariant":
        return None
    splits = {}
    for gemm, name in (("gemm1", "w13"), ("gemm2", "w2")):
        config = _layer_config(tensors, params, name)
        tuning = _tuning(config, params, len(tensors["x"]))
        tiles = config.shape_k // tuning["block_shape"][2]
        if tuning.get("use_stream_k", True) and tiles > 1:
            splits[gemm] = {
                "splits": min(tiles, _MOST_SPLITS),
                "narrow_splits": True,
                "split_order": "descending",
                "stream_k": _schedule(tuning, tiles, params),
            }
    return {"name": "humming-stream-k", **splits} if splits else None


def _in_humming_terms(weights: Tensors, params: Params, name: str) -> Tensors:
    scale = weights[f"{name}_scale"]
    matrix = {
        "weight": weights[name].view(torch.int32),
        "weight_scale": scale.view(torch.float8_e8m0fnu) if params["scheme"] == "mxfp4_a16" else scale,
    }
    if (params["scheme"], params["dtype"]) == ("mxfp4_a16", "fp16"):
        exponents = scale.int() - 127
        in_range = ((exponents >= -14) & (exponents <= 15)).all()
        require(in_range, "in fp16 a scale's exponent has five bits, and this adapter does not shift these")
    if f"{name}_zero" in weights:
        # An int32 holds the zero points of eight rows.
        zeros = weights[f"{name}_zero"].mT
        packed = (zeros[..., 0::2] | (zeros[..., 1::2] << 4)).flatten().view(torch.int32)
        matrix["zero_point"] = packed.view(*zeros.shape[:2], -1).mT.contiguous()
    if (bias := weights.get(_BIASES[name])) is not None:
        matrix["bias"] = bias.to(FLOATS[params["dtype"]])
        exact = torch.equal(matrix["bias"].float().nan_to_num(), bias.nan_to_num())
        require(exact, "its biases have the layer's dtype, which cannot hold these")
    return matrix


def _prepare(weights: Tensors, params: Params) -> Tensors:
    from humming.ops.launcher import get_stream_k_locks_numel
    from humming.transform import transform_humming_tensors

    ready = with_fused_shared(weights, params)
    for name in ("w13", "w2"):
        config = _layer_config(weights, params, name)
        matrix = transform_humming_tensors(config, _in_humming_terms(ready, params, name))
        ready |= {name: matrix["weight"], f"{name}_gemm": (config, matrix)}
    ready["locks"] = weights["w2"].new_zeros(get_stream_k_locks_numel(), dtype=torch.int32)
    return ready


def _gemm(inputs: torch.Tensor, tensors: Tensors, params: Params, name: str, routes: Routes) -> torch.Tensor:
    """Takes a row for each token or for each route, and returns one for each route."""
    from humming.forward import humming_forward

    config, matrix = tensors[f"{name}_gemm"]
    tuning = _tuning(config, params, len(routes.ids))
    block, count = tuning["block_shape"][0], routes.ids.numel()
    rows = _unfused.sort_routes(routes, block)
    out = inputs.new_empty((count, 2 * params["intermediate"] if name == "w13" else params["hidden"]))
    codes, scales = _unfused.quantize_groups(inputs) if params["scheme"] == "fp8_block" else (inputs, None)
    humming_forward(
        config,
        codes.contiguous(),
        **matrix,
        outputs=out,
        input_scale=scales,
        sorted_ids=torch.where(rows.route_of_row < 0, count, rows.route_of_row),
        expert_ids=rows.expert_of_row[::block].contiguous(),
        num_tokens_padded=rows.end,
        locks=tensors["locks"],
        top_k=count // len(inputs),
        compute_config=_mode(params),
        tuning_config=tuning,
    )
    return out


@backend(
    name="humming",
    requires=["humming.forward"],
    device="cuda",
    accept=_accept,
    prepare=_prepare,
    tactics=["default", "batch-invariant"],
    profile=_profile,
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> torch.Tensor:
    x, routes = tensors["x"], _unfused.local_routes(tensors, params)
    if len(x) == 0:
        return torch.empty_like(x)
    gate, up = _gemm(x, tensors, params, "w13", routes).chunk(2, dim=1)
    return _unfused.combine(_gemm(_unfused.swiglu(gate, up, params), tensors, params, "w2", routes), routes)
