"""FlashInfer's TRT-LLM kernels for Blackwell, from logits or from given routes."""

import functools

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck._reports import ran
from moecheck.adapters import _flashinfer
from moecheck.adapters._flashinfer import E4M3
from moecheck.adapters._options import ROUTING, SWIGLU, options_of, require, require_layer
from moecheck.adapters._routes import logits_of, routes_of
from moecheck.adapters._weights import first_local_expert, router_weights

_TILE = 128
_FP4 = ("nvfp4", "mxfp4_a8", "mxfp4_a16")
_COMMON = ("gelu", "ungated relu2", "silu_step")
# For each scheme: its entry point without the ending, its activations, and its own options.
_ENTRIES = {
    "bf16": ("trtllm_bf16", (*SWIGLU, "ungated relu2", "silu_step"), ()),
    "fp8_tensor": (
        "trtllm_fp8_per_tensor_scale",
        ("silu", *_COMMON),
        ("scales=static", "split_scales", "weight_on=gemm1"),
    ),
    "fp8_block": ("trtllm_fp8_block_scale", SWIGLU, ()),
    "mxfp8": ("trtllm_fp8_block_scale", (*SWIGLU, *_COMMON), ()),
    **dict.fromkeys(
        _FP4,
        (
            "trtllm_fp4_block_scale",
            (*SWIGLU, *_COMMON, "situ"),
            ("scales=static", "split_scales", "expert_bias"),
        ),
    ),
}
_autotuning = _flashinfer.Autotuning()


def require_trtllm(tensors: Tensors, params: Params) -> None:
    require(torch.cuda.get_device_capability()[0] == 10, "the TRT-LLM kernels need compute capability 10")
    require(params["scheme"] != "fp8_tensor" or "x_scale" in tensors, "per-tensor FP8 needs scales=static")
    require(len(tensors["x"]) > 0, "the TRT-LLM kernels need at least one token")
    require(params["experts"] % 4 == 0, "the TRT-LLM kernels need a multiple of 4 experts")
    require(params["top_k"] < params["experts"], "the TRT-LLM kernels need more experts than top_k")
    require(params["weight_on"] == "output" or "routing" in params, "only Llama 4's router scales the input")
    split = "split_scales" in options_of(tensors, params)
    require(not split or "limit" not in params, "one clamp on raw accumulators cannot serve split_scales")
    _flashinfer.routing_method(tensors, params)


def _accept(tensors: Tensors, params: Params) -> None:
    entry, activations, options = _ENTRIES.get(params.get("scheme", ""), ("flashinfer", (), ()))
    options = (*ROUTING, "ep", *options)
    require_layer(f"{entry}_moe", tensors, params, schemes=_ENTRIES, activations=activations, options=options)
    require_trtllm(tensors, params)
    scheme, routing = params["scheme"], params.get("routing", {})
    is_step = params["activation"] == "silu_step"
    require(not is_step or not scheme.startswith("mxfp4"), "of the FP4 schemes only nvfp4 has silu_step")
    # It does not check this. SGLang pads, since the result is wrong otherwise.
    require(
        scheme != "nvfp4" or params["hidden"] % 256 == 0,
        "nvfp4 needs a hidden size that is a multiple of 256",
    )
    if entry == "trtllm_fp8_block_scale" and "bias" in tensors:
        groups, most = max(routing["n_group"], 1), 8 if params["experts"] <= 384 else 22
        kept = params["experts"] * (routing["topk_group"] if groups > 1 else 1) // groups
        require(params["top_k"] <= min(most, kept - 1), f"{entry}_moe does not take so many routes")


def _shuffled(name: str, matrices: torch.Tensor, params: Params) -> torch.Tensor:
    from flashinfer import reorder_rows_for_gated_act_gemm, shuffle_matrix_a, shuffle_matrix_sf_a
    from flashinfer.fused_moe import convert_to_block_layout

    def one(matrix: torch.Tensor) -> torch.Tensor:
        if name.startswith(("w13", "b13")) and params["gated"]:
            matrix = reorder_rows_for_gated_act_gemm(matrix)
        if name.endswith("_scale"):
            return torch.reshape(shuffle_matrix_sf_a(matrix, _TILE), matrix.shape)
        rows: torch.Tensor = shuffle_matrix_a(matrix.view(torch.uint8), _TILE)
        return (convert_to_block_layout(rows, 128) if params["scheme"] == "bf16" else rows).view(matrix.dtype)

    columns = matrices.unsqueeze(-1) if matrices.dim() == 2 else matrices
    shuffled = torch.stack([one(matrix) for matrix in columns])
    return shuffled.squeeze(-1) if matrices.dim() == 2 else shuffled


def arranged(weights: Tensors, params: Params) -> Tensors:
    """The matrices, block scales and biases in the kernels' order and dtypes."""
    scheme, weights = params["scheme"], _flashinfer.up_first(weights, params)
    names = ["w13", "w2", "b13", "b2"] + (["w13_scale", "w2_scale"] if scheme in ("mxfp8", *_FP4) else [])
    if scheme != "fp8_block":
        weights.update({name: _shuffled(name, weights[name], params) for name in names if name in weights})
    as_fp8 = ("w13_scale", "w2_scale") if scheme in _FP4 else () if scheme == "bf16" else ("w13", "w2")
    return {**weights, **{name: weights[name].view(E4M3) for name in as_fp8}}


def raw_constants(weights: Tensors, params: Params) -> Tensors:
    """The activation works on raw accumulators, so what is added to or compared with them is scaled."""
    gate, up, _ = _flashinfer.accumulator_scales(weights, params)
    constants = _flashinfer.activation_constants(weights, params)
    divisors = {"limit": gate} if params["activation"] == "situ" else {"limit": gate, "beta": up}
    keys = {"alpha": "gemm1_alpha", "beta": "gemm1_beta", "limit": "gemm1_clamp_limit"}
    return {keys[name]: value / divisors.get(name, 1) for name, value in constants.items()}


def _prepare(weights: Tensors, params: Params) -> Tensors:
    _flashinfer.watch_compilers()
    scheme = params["scheme"]
    gate, up, down = _flashinfer.accumulator_scales(weights, params)
    if "b13" in weights:
        halves = torch.stack((gate, up) if params["gated"] else (gate,), dim=1)
        by_row = halves.repeat_interleave(params["intermediate"], dim=1)
        weights = {**weights, "b13": weights["b13"] / by_row, "b2": weights["b2"] / down[:, None]}
    linear = up if params["gated"] and params["activation"] != "situ" else torch.ones_like(up)
    first = linear * weights["act_scale"].reciprocal() if "act_scale" in weights else linear
    ready = arranged(weights, params)
    arguments = {
        "gemm1_weights": ready["w13"],
        "gemm2_weights": ready["w2"],
        **raw_constants(weights, params),
    }
    if scheme == "fp8_tensor":
        arguments.update(
            output1_scales_scalar=first, output1_scales_gate_scalar=gate, output2_scales_scalar=down
        )
    elif scheme != "bf16":
        arguments.update(gemm1_weights_scale=ready["w13_scale"], gemm2_weights_scale=ready["w2_scale"])
    if scheme in _FP4:
        arguments = {**dict.fromkeys(("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")), **arguments}
        arguments.update(gemm1_bias=ready.get("b13"), gemm2_bias=ready.get("b2"))
        arguments.update(
            output1_scale_scalar=first, output1_scale_gate_scalar=gate, output2_scale_scalar=down
        )
    arguments.update(local_expert_offset=first_local_expert(weights), local_num_experts=len(weights["w2"]))
    return {"arguments": arguments, "x_scale": weights.get("x_scale"), **router_weights(weights)}


def _input_arguments(tensors: Tensors, params: Params) -> Tensors:
    from flashinfer.fused_moe import Fp8QuantizationType

    scheme = params["scheme"]
    x, scales = _flashinfer.quantized_input(tensors, params)
    arguments: Tensors = {"hidden_states": x}
    if scheme == "fp8_tensor":
        arguments.update(use_routing_scales_on_input=params["weight_on"] == "gemm1")
    elif scheme == "fp8_block" and scales is not None:
        arguments.update(hidden_states_scale=scales.T.contiguous())
    elif scheme == "mxfp8":
        arguments.update(hidden_states_scale=scales, use_shuffled_weight=True)
        arguments.update(fp8_quantization_type=Fp8QuantizationType.MxFp8)
    elif scheme in _FP4:
        arguments.update(hidden_states_scale=None if scales is None else scales.view(E4M3))
    return arguments


def _routing_arguments(tensors: Tensors, params: Params) -> Tensors:
    routing = params.get("routing", {})
    arguments = {
        "num_experts": params["experts"],
        "top_k": params["top_k"],
        **_flashinfer.router_constants(tensors, params),
        "routing_method_type": _flashinfer.routing_method(tensors, params),
    }
    if routing or params["scheme"] != "bf16":
        arguments.update(routing_bias=tensors.get("bias"))
    if routing:
        return {**arguments, "routing_logits": logits_of(tensors, params)}
    routes = routes_of(tensors, params)
    # Masked, or a negative weight would overwrite the id.
    weight_bits = routes.weights.bfloat16().view(torch.int16).int() & 0xFFFF
    return {**arguments, "topk_ids": (routes.ids.int() << 16) | weight_bits}


@backend(
    name="flashinfer",
    requires=["flashinfer.fused_moe"],
    device="cuda",
    accept=_accept,
    hidden_multiple=128,
    intermediate_multiple=128,
    prepare=_prepare,
    tactics=["default", "auto"],
    profile="flashinfer-trtllm",
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> torch.Tensor:
    from flashinfer import fused_moe

    entry = _ENTRIES[params["scheme"]][0] + ("_moe" if "routing" in params else "_routed_moe")
    call = functools.partial(
        getattr(fused_moe, entry),
        **tensors["arguments"],
        **_input_arguments(tensors, params),
        **_routing_arguments(tensors, params),
        intermediate_size=params["intermediate"],
        activation_type=_flashinfer.activation_type(params).value,
        **_autotuning.arguments(tensors, params),
    )
    ran(entry)
    return _autotuning.run(call, tensors, params)
