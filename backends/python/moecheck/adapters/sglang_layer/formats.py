"""The checkpoint format through which SGLang takes a scheme: its quantization config and its parameters."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from moecheck._declaration import Params
from moecheck.adapters._options import require
from moecheck.adapters.sglang_layer.spec import Spec

# By the end of a tensor's name in a case: the end of its parameter's name, and its dtype if another.
Parameters = Mapping[str, tuple[str, torch.dtype | None]]

_E4M3 = torch.float8_e4m3fn
_W4AFP8_GROUP = 128


@dataclass(frozen=True)
class Format:
    config: Mapping[str, Any] | None  # quantization_config in config.json
    parameters: Parameters
    flag: str | None = None  # --quantization

    @property
    def method(self) -> str | None:
        return None if self.config is None else str(self.config["quant_method"])

    @property
    def config_text(self) -> str:
        return json.dumps(self.config)

    @property
    def is_transposed(self) -> bool:
        """Whether this form's matrices are [inputs, outputs]."""
        return self.method in ("awq", "gptq")


def format_of(spec: Spec, runner: str) -> Format:
    """The format in which models of this scheme are released, or the one through which `runner` takes it."""
    form = _released_format(spec, runner)
    if runner == "humming" and spec.scheme in ("fp8_block", "int4_a16", "nvfp4"):
        return replace(form, flag="humming")
    if runner == "triton" and form.is_transposed:
        return replace(form, flag="moe_wna16")
    return form


def _released_format(spec: Spec, runner: str) -> Format:
    fp8 = {"quant_method": "fp8", "activation_scheme": "static" if spec.static_scales else "dynamic"}
    config: Params
    match spec.scheme:
        case "fp8_tensor":
            return Format(fp8, _parameters(_E4M3, "weight_scale"))
        case "fp8_block":
            config = {**fp8, "weight_block_size": [spec.group_size] * 2}
            return Format(config, _parameters(_E4M3, "weight_scale_inv"))
        case "mxfp8":
            return Format({**fp8, "quant_method": "mxfp8"}, _parameters(_E4M3, "weight_scale_inv"))
        case "fp8_channel":
            weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
            config = _compressed_tensors("float-quantized", weights, fp8_inputs=True)
            return Format(config, _parameters(_E4M3, "weight_scale"))
        case "int8":
            return Format({"quant_method": "w8a8_int8"}, _parameters(None, "weight_scale"))
        case "int4_a16" | "int8_a16" | "int8_group_a16":
            return _weight_only_integers(spec, runner)
        case "int4_a8" | "int4_fp8_tensor":
            return _w4afp8(spec)
        case "mxfp4_a8" | "mxfp4_a16" | "mxfp4_fp8_block" if _is_like_deepseek_v4(spec, runner):
            config = {**fp8, "weight_block_size": [128, 128], "routed_experts_quant_method": "mxfp4"}
            return Format(config, _parameters(torch.int8, "weight_scale_inv", torch.float8_e8m0fnu))
        case "mxfp4_a8" | "mxfp4_a16" | "mxfp4_fp8_block":
            return Format({"quant_method": "mxfp4"}, _parameters(None, "weight_scale"))
        case "mxfp4":
            return Format(_quark_mxfp4(), _parameters(None, "weight_scale"))
        case "nvfp4" | "nvfp4_a16":
            algorithm = "NVFP4" if spec.scheme == "nvfp4" else "W4A16_NVFP4"
            config = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": []}
            scale2 = {"_scale2": ("weight_scale_2", None)}
            return Format(config, {**_parameters(None, "weight_scale", _E4M3), **scale2})
    assert spec.scheme in ("bf16", "fp16"), f"no format for {spec.scheme}"
    return Format(None, {"": ("weight", None)})


def _parameters(codes: torch.dtype | None, scale: str, scale_codes: torch.dtype | None = None) -> Parameters:
    return {"": ("weight", codes), "_scale": (scale, scale_codes)}


def _is_like_deepseek_v4(spec: Spec, runner: str) -> bool:
    """MXFP4 comes as in gpt-oss, or as the experts of an FP8 checkpoint. Humming takes only the second."""
    return runner == "humming" or (spec.has_fp4_experts_of_fp8 and not spec.is_gpt_oss)


def _weight_only_integers(spec: Spec, runner: str) -> Format:
    parameters: Parameters = {"": ("qweight", None), "_scale": ("scales", None)}
    if spec.zero_points:
        awq = {"quant_method": "awq", "bits": 4, "group_size": spec.group_size, "zero_point": True}
        return Format({**awq, "version": "gemm"}, {**parameters, "_zero": ("qzeros", None)})
    if runner == "triton" and spec.scheme == "int8_group_a16":
        gptq = {"quant_method": "gptq", "bits": 8, "group_size": spec.group_size}
        return Format({**gptq, "sym": True, "desc_act": False}, parameters)
    return _packed_integers(spec, fp8_inputs=False)


def _w4afp8(spec: Spec) -> Format:
    require(not spec.zero_points, "W4AFP8 has no zero points")
    require(spec.group_size == _W4AFP8_GROUP, f"W4AFP8's groups are {_W4AFP8_GROUP} wide")
    if spec.static_scales:
        return Format({"quant_method": "w4afp8"}, _parameters(torch.int8, "weight_scale_inv"))
    return _packed_integers(spec, fp8_inputs=True)


def _packed_integers(spec: Spec, fp8_inputs: bool) -> Format:
    weights: Params = {"num_bits": 4 if spec.formats.weights == "int4" else 8, "type": "int"}
    by_group = {"strategy": "group", "group_size": spec.group_size}
    scales = {"strategy": "channel"} if spec.formats.weights == "int8" else by_group
    parameters = {"": ("weight_packed", torch.int32), "_scale": ("weight_scale", None)}
    return Format(_compressed_tensors("pack-quantized", {**weights, **scales}, fp8_inputs), parameters)


def _compressed_tensors(packing: str, weights: Params, fp8_inputs: bool) -> dict[str, Any]:
    inputs = {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": True, "dynamic": True}
    group = {
        "targets": ["Linear"],
        "weights": {"symmetric": True, "dynamic": False, **weights},
        "input_activations": inputs if fp8_inputs else None,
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
    """Returns the parameters that the layer must have, to take all of the case's tensors."""
    ends = [name for name, _ in form.parameters.values()]
    ends += ["weight_bias"] * spec.biases + ["input_scale"] * spec.static_scales
    return [f"{matrix}_{end}" for matrix in ("w13", "w2") for end in ends]
