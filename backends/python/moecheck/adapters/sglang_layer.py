"""SGLang's whole FusedMoE layer under `Fp8MoEMethod` or `QuarkW4A4MXFp4MoE`, from its weight loader on.

The layer picks its runner as a server would, so SGLANG_USE_AITER=1 sends it to AITER.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters import _sglang
from moecheck.adapters._options import GPT_OSS, ROUTING, require, require_layer
from moecheck.adapters._process_group import init_world
from moecheck.adapters._routes import router_of, routes_of
from moecheck.adapters._weights import as_loaded, block_shape_of, load_experts, router_weights

_ACTIVATIONS = ("silu", "silu+limit", GPT_OSS, "gelu", "situ")
_OPTIONS = (*ROUTING, "dtype=fp16", "weight_on=gemm1", "shared=fused")
_FROM_RUNNER_CONFIG = (
    *("num_experts", "hidden_size", "top_k", "num_fused_shared_experts", "params_dtype", "activation"),
    *("is_gated", "gate_up_interleaved", "apply_router_weight_on_input", "inplace"),
    *("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"),
)
_MXFP4 = {
    "dtype": "fp4",
    "qscheme": "per_group",
    "group_size": 32,
    "scale_format": "e8m0",
    "round_method": "half_even",
    "scale_calculation_mode": "even",
}


@functools.cache
def _enter_parallel_state() -> None:
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.moe.utils import initialize_moe_config

    _sglang.publish_settings()
    initialize_moe_config()
    init_world(parallel_state)
    parallel_state.initialize_model_parallel()  # at the widths in the settings, which are all 1


def _loaded_layer(weights: Tensors, params: Params, quant_config: Any, names: Mapping[str, str]) -> Tensors:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    config = _sglang.runner_config(weights, params)
    with torch.device(weights["w2"].device):
        layer = FusedMoE(
            intermediate_size=params["intermediate"],
            layer_id=0,
            quant_config=quant_config,
            prefix="experts",
            **{field: getattr(config, field) for field in _FROM_RUNNER_CONFIG},
        )
    load_experts(layer, weights, {"w13": "w13_weight", "w2": "w2_weight", **names})
    layer.quant_method.process_weights_after_loading(layer)
    return {"layer": layer, **router_weights(weights)}


def _accept(method: str, schemes: list[str], options: list[str], tensors: Tensors, params: Params) -> None:
    options = [*_OPTIONS, *options]
    require_layer(method, tensors, params, schemes=schemes, activations=_ACTIVATIONS, options=options)
    whole_blocks = params["scheme"] != "fp8_block" or params["intermediate"] % 128 == 0
    require(whole_blocks, "its gate and up must each be whole blocks of 128 rows")
    if params["scheme"] == "mxfp8" and torch.version.hip is None:
        require(torch.cuda.get_device_capability()[0] == 10, "on NVIDIA, its MXFP8 needs SM100")
    if "routing" in params:
        router_of(tensors, params)


def _prepare_fp8(weights: Tensors, params: Params) -> Tensors:
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    _enter_parallel_state()
    weights, scheme = as_loaded(weights, params), params["scheme"]
    suffix = "scale" if scheme == "fp8_tensor" else "scale_inv"
    names = {"w13_scale": f"w13_weight_{suffix}", "w2_scale": f"w2_weight_{suffix}"}
    if "x_scale" in weights:
        names.update(x_scale="w13_input_scale", act_scale="w2_input_scale")
        weights.update({name: weights[name].expand(len(weights["w2"])) for name in ("x_scale", "act_scale")})
    config = Fp8Config(
        is_checkpoint_fp8_serialized=True,
        activation_scheme="static" if "x_scale" in weights else "dynamic",
        weight_block_size=[1, 32] if scheme == "mxfp8" else block_shape_of(params),
        use_mxfp8=scheme == "mxfp8",
    )
    return _loaded_layer(weights, params, config, names)


def _prepare_quark(weights: Tensors, params: Params) -> Tensors:
    from sglang.srt.layers.quantization.quark.quark import QuarkConfig

    _enter_parallel_state()
    formats = {"weight": {**_MXFP4, "is_dynamic": False}, "input_tensors": {**_MXFP4, "is_dynamic": True}}
    as_in_a_checkpoint = {
        "quant_method": "quark",
        "global_quant_config": formats,
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": [],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "packed_modules_mapping": {},
    }
    names = {"w13_scale": "w13_weight_scale", "w2_scale": "w2_weight_scale"}
    return _loaded_layer(
        as_loaded(weights, params), params, QuarkConfig.from_config(as_in_a_checkpoint), names
    )


def _forward(tensors: Tensors, params: Params) -> Tensors:
    routes = routes_of(tensors, params, _sglang.select)
    require(not routes.has_gaps, "a layer that holds every expert takes no slot without one")
    return {"out": tensors["layer"](tensors["x"], _sglang.topk_output(routes)), **routes.stages}


fp8_moe = backend(
    name="sglang-fp8",
    requires=["sglang.srt.layers.quantization.fp8"],
    device="cuda",
    accept=functools.partial(
        _accept, "Fp8MoEMethod", ["fp8_tensor", "fp8_block", "mxfp8"], ["scales=static"]
    ),
    prepare=_prepare_fp8,
    stages=["topk_ids", "topk_weights"],
)(_forward)

quark_moe = backend(
    name="sglang-quark",
    requires=["aiter", "sglang.srt.layers.quantization.quark.quark"],
    device="cuda",
    accept=functools.partial(_accept, "QuarkW4A4MXFp4MoE", ["mxfp4"], []),
    prepare=_prepare_quark,
    profile="aiter",
    stages=["topk_ids", "topk_weights"],
)(_forward)
