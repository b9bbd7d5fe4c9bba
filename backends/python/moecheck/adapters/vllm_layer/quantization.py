"""A scheme as vLLM is told of it: a checkpoint's quantization config, and a server's settings beside it."""

from typing import Any

from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform

from moecheck.adapters._options import require
from moecheck.adapters.vllm_layer.spec import SIXTEEN_BIT, Spec

_FP8 = {"type": "float", "num_bits": 8}
_MX_GROUPS = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_USUAL_BLOCK = 128


def quantization_of(spec: Spec) -> Any:
    """The config object that vLLM makes of a config.json, with the checks that it makes at start-up."""
    if spec.scheme in SIXTEEN_BIT:
        return None
    entry = _config_json(spec)
    method = entry["quant_method"]
    config = get_quantization_config(method).from_config(entry)
    require(spec.dtype in config.get_supported_act_dtypes(), f"vLLM's {method} does not take {spec.dtype}")
    capability, least = current_platform.get_device_capability(), config.get_min_capability()
    require(capability is None or capability.to_int() >= least, f"vLLM's {method} needs capability {least}")
    return config


def environment_of(spec: Spec) -> dict[str, str]:
    """No checkpoint asks a GPU for INT8 activations beside INT4 weights. A server's operator does."""
    return {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "int8"}'} if spec.scheme == "int4_int8" else {}


def _config_json(spec: Spec) -> dict[str, Any]:
    """vLLM has no weight-only FP8 checkpoints for experts: some back ends just leave activations wide."""
    block = spec.group_size or _USUAL_BLOCK
    match spec.formats:
        case ("fp8_tensor", _):
            return {"quant_method": "fp8", "activation_scheme": "static" if spec.static_scales else "dynamic"}
        case ("fp8_block", _):
            return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block] * 2}
        case ("fp8_channel", _) | ("int8", "int8"):
            kind = "int" if spec.scheme == "int8" else "float"
            codes = {"type": kind, "num_bits": 8}
            weights, inputs = {**codes, "strategy": "channel"}, {**codes, "strategy": "token"}
            return _compressed_tensors(f"{kind}-quantized", weights, inputs)
        case ("int8", _):
            return _compressed_tensors(
                "pack-quantized", {"type": "int", "num_bits": 8, "strategy": "channel"}
            )
        case ("int4" | "int8_group" as form, activations):
            groups = {"strategy": "group", "group_size": block, "symmetric": not spec.zero_points}
            codes = {"type": "int", "num_bits": 4 if form == "int4" else 8, **groups}
            per_token = {**_FP8, "strategy": "token"} if activations == "fp8_token" else None
            require(not (per_token and spec.zero_points), "vLLM's W4A8 takes no zero points")
            return _compressed_tensors("pack-quantized", codes, per_token)
        case ("mxfp8", _):
            return _compressed_tensors("mxfp8-quantized", _FP8 | _MX_GROUPS, _FP8 | _MX_GROUPS)
        case ("mxfp4", "a16" | "mxfp8"):
            return {"quant_method": "gpt_oss_mxfp4" if spec.is_gpt_oss else "mxfp4"}
        case ("mxfp4", activations):
            codes = {"type": "float", "num_bits": 4, **_MX_GROUPS}
            by_group = {**_FP8, "strategy": "group", "group_size": block}
            return _compressed_tensors(
                "mxfp4-pack-quantized", codes, codes if activations == "mxfp4" else by_group
            )
        case _:
            return _modelopt_nvfp4(spec.formats.activations)


def _compressed_tensors(
    form: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None
) -> dict[str, Any]:
    activations = inputs and {**inputs, "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "format": form}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


def _modelopt_nvfp4(activations: str) -> dict[str, Any]:
    algorithm = "W4A16_NVFP4" if activations == "a16" else "NVFP4"
    entry: dict[str, Any] = {"quant_method": "modelopt_fp4", "quant_algo": algorithm, "group_size": 16}
    if activations == "nvfp4_token":
        # Here vLLM puts a server's --quantization-config.
        entry["_online_quantization_args"] = QuantizationConfigArgs(moe={"activation": "nvfp4_per_token"})
    return entry
