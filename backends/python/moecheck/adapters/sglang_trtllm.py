"""SGLang's wrapper around FlashInfer's TRT-LLM kernels, with its own weight preparation."""

from typing import Any

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters import _flashinfer, _sglang
from moecheck.adapters._options import ROUTING, SWIGLU, require, require_layer
from moecheck.adapters._routes import logits_of, router_of, routes_of
from moecheck.adapters._weights import as_loaded, first_local_expert, router_weights
from moecheck.adapters.flashinfer_trtllm import arranged, raw_constants, require_trtllm

# For each scheme: the activations that its quant_info has fields for, and its own options.
_TAKES = {
    "bf16": (("silu", "silu+limit", "ungated relu2"), ()),
    "fp8_tensor": (("silu", "silu+limit", "ungated relu2"), ("scales=static", "weight_on=gemm1")),
    "fp8_block": (SWIGLU, ()),
    "mxfp8": ((*SWIGLU, "ungated relu2"), ()),
    "nvfp4": ((*SWIGLU, "gelu", "situ", "ungated relu2"), ("scales=static", "split_scales")),
}


def _accept(tensors: Tensors, params: Params) -> None:
    activations, options = _TAKES.get(params.get("scheme", ""), ((), ()))
    entry, options = "SGLang's TRT-LLM runner", (*ROUTING, "ep", *options)
    require_layer(entry, tensors, params, schemes=_TAKES, activations=activations, options=options)
    require_trtllm(tensors, params)
    pads = params["scheme"] in ("fp8_tensor", "mxfp8", "nvfp4")
    require(pads or params["intermediate"] % 128 == 0, "intermediate must be a multiple of 128")
    if "routing" in params:
        require(router_of(tensors, params).renormalize or params["scheme"] != "bf16", "bf16 must renormalize")


def _layer(weights: Tensors, params: Params, **tensors: torch.Tensor) -> Any:
    """As much of a FusedMoE as the align_* functions read."""
    layer: Any = torch.nn.Module()
    layer.moe_runner_config = _sglang.runner_config(weights, params)
    for name, tensor in {"w13_weight": weights["w13"], "w2_weight": weights["w2"], **tensors}.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return layer


def _taken(layer: Any, *names: str) -> Tensors:
    return {name: getattr(layer, name).data for name in ("w13_weight", "w2_weight", *names)}


def _fp8_fields(runner: Any, weights: Tensors, params: Params) -> Tensors:
    if params["scheme"] == "fp8_tensor":
        scales = {"w13_weight_scale": weights["w13_scale"], "w2_weight_scale": weights["w2_scale"]}
        scales.update(w13_input_scale=weights["x_scale"][0], w2_input_scale=weights["act_scale"][0])
        layer = _layer(weights, params, **scales)
        runner.align_fp8_moe_weights_for_flashinfer_trtllm(layer, swap_w13_halves=True)
        folded = ("output1_scales_scalar", "output1_scales_gate_scalar", "output2_scales_scalar")
        fields = _taken(layer, "w13_input_scale", *folded)
        return {**fields, "block_quant": False, "use_routing_scales_on_input": params["weight_on"] == "gemm1"}
    weights, mx = _flashinfer.up_first(weights, params), params["scheme"] == "mxfp8"
    scales = {"w13_weight_scale_inv": weights["w13_scale"], "w2_weight_scale_inv": weights["w2_scale"]}
    layer = _layer(weights, params, **scales)
    if mx:
        runner.align_mxfp8_moe_weights_for_flashinfer_trtllm(layer)
    return {
        **_taken(layer, *scales),
        "block_quant": True,
        "use_mxfp8": mx,
        "weight_block_k": 32 if mx else 128,
    }


def _fp4_fields(runner: Any, weights: Tensors, params: Params) -> Tensors:
    gate, up, down = _flashinfer.accumulator_scales(weights, params)
    weights = _flashinfer.up_first(weights, params)
    scales = {f"{w}_weight_scale": weights[f"{w}_scale"].view(_flashinfer.E4M3) for w in ("w13", "w2")}
    second_input = weights["act_scale"][0].reciprocal()
    layer = _layer(
        weights, params, **scales, g1_alphas=gate, g1_alphas_up=up, w2_input_scale_quant=second_input
    )
    runner.align_fp4_moe_weights_for_flashinfer_trtllm(layer)
    return {
        **_taken(layer, *scales, "g1_scale_c", "g1_alphas"),
        "g2_alphas": down,
        "w13_input_scale_quant": weights["x_scale"][0].reciprocal(),
        "intermediate_size_per_partition": layer.intermediate_size_per_partition,
    }


def _quant_info(weights: Tensors, params: Params) -> Any:
    from sglang.srt.layers.moe.moe_runner import flashinfer_trtllm as runner

    common = {"global_num_experts": params["experts"], "local_expert_offset": first_local_expert(weights)}
    common.update(raw_constants(weights, params))
    if params["scheme"] == "bf16":
        ready = arranged(weights, params)
        return runner.FlashInferTrtllmBf16MoeQuantInfo(ready["w13"], ready["w2"], **common)
    common.update(local_num_experts=len(weights["w2"]))
    common.update(routing_method_type=_flashinfer.routing_method(weights, params))
    if params["scheme"] == "nvfp4":
        return runner.FlashInferTrtllmFp4MoeQuantInfo(**_fp4_fields(runner, weights, params), **common)
    fields = _fp8_fields(runner, as_loaded(weights, params), params)
    fields.update(intermediate_size=fields["w2_weight"].shape[2])
    fields.update(activation_type=_flashinfer.activation_type(params).value)
    return runner.FlashInferTrtllmFp8MoeQuantInfo(**fields, **common)


def _prepare(weights: Tensors, params: Params) -> Tensors:
    _sglang.enter_context()
    method, scale = _flashinfer.routing_method(weights, params), params.get("routing", {}).get("scale")
    config = _sglang.runner_config(weights, params, routing_method_type=method, routed_scaling_factor=scale)
    return {"quant_info": _quant_info(weights, params), "config": config, **router_weights(weights)}


@backend(
    name="sglang-trtllm",
    requires=["flashinfer.fused_moe", "sglang.srt.layers.moe.moe_runner.flashinfer_trtllm"],
    device="cuda",
    accept=_accept,
    hidden_multiple=128,
    prepare=_prepare,
    profile="flashinfer-trtllm",
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> Any:
    from sglang.srt.layers.moe.moe_runner import flashinfer_trtllm as runner
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import BypassedTopKOutput

    x = tensors["x"]
    if "routing" in params:
        run = runner.fused_experts_none_to_flashinfer_trtllm
        routing = BypassedTopKOutput(
            x, logits_of(tensors, params), _sglang.topk_config(router_of(tensors, params))
        )
    else:
        run = runner.fused_experts_none_to_flashinfer_trtllm_routed
        routing = _sglang.topk_output(routes_of(tensors, params))
    dispatched = StandardDispatchOutput(hidden_states=x, hidden_states_scale=None, topk_output=routing)
    return run(dispatched, tensors["quant_info"], tensors["config"]).hidden_states
