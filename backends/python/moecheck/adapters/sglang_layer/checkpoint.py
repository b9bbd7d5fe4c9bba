"""A case's weights as a checkpoint that SGLang can serve: its quantization config, and its tensors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._weights import FP8_SCHEMES, with_fused_shared
from moecheck.adapters.sglang_layer.spec import Spec

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # of the eight values in a word


@dataclass(frozen=True)
class Format:
    config: Mapping[str, Any] | None = None  # quantization_config in config.json
    # By the end of a tensor's name in a case: the end of its parameter's name, and its dtype if another.
    parameters: Mapping[str, tuple[str, torch.dtype | None]] = field(default_factory=dict)
    flag: str | None = None  # --quantization

    @property
    def method(self) -> str | None:
        return None if self.config is None else str(self.config["quant_method"])

    @property
    def config_text(self) -> str:
        return json.dumps(self.config)


def format_of(spec: Spec, runner: str) -> Format:
    """The format in which models of this scheme are released, or the one through which `runner` takes it."""
    form = _released_format(spec, runner)
    if runner == "humming" and spec.scheme in ("fp8_block", "int4_a16", "nvfp4"):
        return Format(form.config, form.parameters, "humming")
    if runner == "triton" and spec.zero_points:
        return Format(form.config, form.parameters, "moe_wna16")
    return form


def _released_format(spec: Spec, runner: str) -> Format:
    fp8 = {"quant_method": "fp8", "activation_scheme": "static" if spec.static_scales else "dynamic"}
    block_fp8 = {**fp8, "weight_block_size": [128, 128]}
    e4m3 = torch.float8_e4m3fn
    match spec.scheme:
        case "fp8_tensor":
            return Format(fp8, _parameters(e4m3, "weight_scale"))
        case "fp8_block":
            return Format(block_fp8, _parameters(e4m3, "weight_scale_inv"))
        case "mxfp8":
            return Format({**fp8, "quant_method": "mxfp8"}, _parameters(e4m3, "weight_scale_inv"))
        case "fp8_channel":
            config = _compressed_tensors(
                "float-quantized",
                {"num_bits": 8, "type": "float", "strategy": "channel"},
                {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True},
            )
            return Format(config, _parameters(e4m3, "weight_scale"))
        case "int8":
            return Format({"quant_method": "w8a8_int8"}, _parameters(None, "weight_scale"))
        case "int4_a16":
            return _int4_format(spec)
        case "mxfp4_a8" | "mxfp4_a16" if _is_like_deepseek_v4(spec, runner):
            config = {**block_fp8, "routed_experts_quant_method": "mxfp4"}
            return Format(config, _parameters(torch.int8, "weight_scale_inv", torch.float8_e8m0fnu))
        case "mxfp4_a8" | "mxfp4_a16":
            return Format({"quant_method": "mxfp4"}, _parameters(None, "weight_scale"))
        case "mxfp4":
            return Format(_quark_mxfp4(), _parameters(None, "weight_scale"))
        case "nvfp4":
            config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []}
            scale2 = {"_scale2": ("weight_scale_2", None)}
            return Format(config, {**_parameters(None, "weight_scale", e4m3), **scale2})
    return Format(None, {"": ("weight", None)})


def _parameters(
    codes: torch.dtype | None, scale: str, scale_codes: torch.dtype | None = None
) -> dict[str, tuple[str, torch.dtype | None]]:
    return {"": ("weight", codes), "_scale": (scale, scale_codes)}


def _is_like_deepseek_v4(spec: Spec, runner: str) -> bool:
    """MXFP4 comes as in gpt-oss, or as the experts of an FP8 checkpoint. Humming takes only the second."""
    return runner == "humming" or (spec.scheme == "mxfp4_a8" and not spec.is_gpt_oss and not spec.biases)


def _int4_format(spec: Spec) -> Format:
    if spec.zero_points:
        awq = {"quant_method": "awq", "bits": 4, "group_size": spec.group_size, "zero_point": True}
        names = {"": "qweight", "_scale": "scales", "_zero": "qzeros"}
        return Format({**awq, "version": "gemm"}, {end: (name, None) for end, name in names.items()})
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": spec.group_size}
    parameters = {"": ("weight_packed", torch.int32), "_scale": ("weight_scale", None)}
    return Format(_compressed_tensors("pack-quantized", weights, None), parameters)


def _compressed_tensors(packing: str, weights: Params, inputs: Params | None) -> dict[str, Any]:
    defaults = {"symmetric": True, "dynamic": False}
    group = {
        "targets": ["Linear"],
        "weights": defaults | weights,
        "input_activations": inputs and defaults | inputs,
    }
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": {"group_0": group}}


def _quark_mxfp4() -> dict[str, Any]:
    mx = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    mx |= {"round_method": "half_even", "scale_calculation_mode": "even"}
    return {
        "quant_method": "quark",
        "global_quant_config": {
            "weight": {**mx, "is_dynamic": False},
            "input_tensors": {**mx, "is_dynamic": True},
        },
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": [],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }


def parameter_names(spec: Spec, form: Format) -> list[str]:
    """Those that the layer must have, to take all of the case's tensors."""
    ends = [name for name, _ in form.parameters.values()]
    ends += ["weight_bias"] * spec.biases + ["input_scale"] * spec.static_scales
    return [f"{matrix}_{end}" for matrix in ("w13", "w2") for end in ends]


def tensors_of(weights: Tensors, params: Params, spec: Spec, form: Format) -> Tensors:
    """By parameter, with one row for each expert of this rank. Gate and up are still one tensor."""
    weights = with_fused_shared(weights, params)
    stored = {}
    for matrix, bias, input_scale in (("w13", "b13", "x_scale"), ("w2", "b2", "act_scale")):
        for end, (name, dtype) in form.parameters.items():
            tensor = weights[matrix + end]
            if form.method == "awq":
                tensor = _for_awq(tensor, end)
            elif end == "_scale" and spec.scheme in ("fp8_channel", "int8"):
                tensor = tensor.unsqueeze(-1)
            stored[f"{matrix}_{name}"] = tensor if dtype is None else tensor.view(dtype)
        if spec.biases:
            stored[f"{matrix}_weight_bias"] = weights[bias]
        if spec.static_scales:
            stored[f"{matrix}_input_scale"] = weights[input_scale].expand(len(weights["w2"]))
    if params.get("fnuz") and spec.scheme in FP8_SCHEMES:
        # Checkpoints are e4m3fn. The loader keeps the bytes, whose values halve, and doubles the scales.
        stored = {name: tensor / 2 if "scale" in name else tensor for name, tensor in stored.items()}
    return stored


def _for_awq(tensor: torch.Tensor, end: str) -> torch.Tensor:
    """AWQ stores [inputs, outputs], and packs eight outputs into a word."""
    if end == "_scale":
        return tensor.mT
    values = tensor if end == "_zero" else torch.stack((tensor & 15, tensor >> 4), dim=-1).flatten(-2)
    words = values.mT.unflatten(-1, (-1, 8))[..., _AWQ_ORDER].flatten(-2)
    packed: torch.Tensor = words[..., 0::2] | (words[..., 1::2] << 4)
    return packed.contiguous().view(torch.int32)


def shards_of(name: str, tensor: torch.Tensor, spec: Spec, form: Format) -> dict[str, torch.Tensor]:
    """One expert's tensor as a checkpoint has it: w1 is gate, w3 is up and w2 is down."""
    if name.startswith("w2"):
        parts = {"w2": tensor}
    elif not spec.gated:
        parts = {"w1": tensor}
    elif tensor.numel() == 1:
        parts = {"w1": tensor, "w3": tensor}
    else:
        parts = dict(zip(("w1", "w3"), tensor.chunk(2, dim=int(form.method == "awq")), strict=True))
    return {
        shard: part.reshape(()) if part.shape == (1,) else part.contiguous() for shard, part in parts.items()
    }
