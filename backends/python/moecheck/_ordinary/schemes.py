"""Tells a scheme from the weights' dtype and the shapes of their scales."""

from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck._dtypes import as_codes
from moecheck._formats import FP8_WEIGHTS, Formats, formats_of, scheme_of

# Each flag, with the schemes that it stands for.
FLAGS = {
    "use_fp8_w8a8": (*FP8_WEIGHTS, "mxfp8"),
    "use_int8_w8a8": ("int8",),
    "use_int4_w4a16": ("int4_a16",),
    "use_mxfp4_w4a4": ("mxfp4",),
    "use_mxfp4_w4a8": ("mxfp4_a8", "mxfp4_fp8_tensor"),
    "use_mxfp4_w4a16": ("mxfp4_a16",),
    "use_nvfp4_w4a4": ("nvfp4",),
    "use_int8_w8a16": ("int8_a16", "int8_group_a16"),
    "use_fp8_w8a16": tuple(f"{weights}_a16" for weights in (*FP8_WEIGHTS, "mxfp8")),
    "use_nvfp4_w4a16": ("nvfp4_a16",),
}
_OCP_SCHEMES = {"w_mxfp4_a_mxfp4": "mxfp4", "w_mxfp4": "mxfp4_a16", "w_mxfp4_a_fp8": "mxfp4_fp8_tensor"}
# Where no flag names other activations.
_USUAL_ACTIVATIONS = {
    "bf16": "a16",
    "fp16": "a16",
    "int4": "a16",
    "int8_group": "a16",
    "fp8_channel": "fp8_token",
}
_STATIC_ACTIVATIONS = ("fp8_tensor", "nvfp4")
UINT8_ZERO = 128  # the frameworks hold INT8 in groups without a sign
_MX_GROUP = 32


def take_scheme(tensors: Tensors, options: dict[str, Any]) -> Params:
    """Removes the options that concern it, and refuses those that contradict the tensors."""
    flags = [flag for flag in FLAGS if options.pop(flag, False)]
    block = list(options.pop("block_shape", None) or [])
    per_row = [
        bool(options.pop(key)) for key in ("per_channel_quant", "per_act_token_quant") if key in options
    ]
    options.pop("per_out_ch_quant", None)  # the scales' shape tells
    ocp = options.pop("ocp_mx_scheme", None)
    if ocp is not None and ocp not in _OCP_SCHEMES:
        raise ValueError(f"moecheck has no scheme for ocp_mx_scheme={ocp!r}")
    named = options.pop("scheme", None) or _OCP_SCHEMES.get(ocp)
    formats = formats_of(named) if named else _inferred(tensors, flags, block, any(per_row))
    scheme = scheme_of(formats)
    for flag in flags:
        if scheme not in FLAGS[flag]:
            raise ValueError(f"{flag} is set, but the weights and their scales are those of {scheme}")
    params: Params = {"scheme": scheme}
    if formats.weights == "fp8_block" and block:
        if block != [block[0]] * 2:
            raise ValueError(f"the blocks of {scheme} are square, not block_shape={block}")
        params["group_size"] = block[0]
    is_named_fnuz = str(named).lower().endswith("_fnuz")
    if options.pop("fnuz", False) or is_named_fnuz or tensors["w13"].dtype == torch.float8_e4m3fnuz:
        params["fnuz"] = True
    if "group_size" in options:
        params["group_size"] = options.pop("group_size")
    return params


def _inferred(tensors: Tensors, flags: list[str], block: list[int], per_row: bool) -> Formats:
    weights = _weight_format(tensors, block, per_row)
    flagged = [each for flag in flags for each in map(formats_of, FLAGS[flag]) if each.weights == weights]
    if "x_scale" in tensors:
        flagged.sort(key=lambda formats: formats.activations not in _STATIC_ACTIVATIONS)
    if flagged:
        return flagged[0]
    if weights == "mxfp4" and not flags:
        raise ValueError(
            "MXFP4 weights go with several activations: pass scheme='mxfp4', 'mxfp4_a8' or 'mxfp4_a16'"
        )
    return Formats(weights, _USUAL_ACTIVATIONS.get(weights, weights))


def _weight_format(tensors: Tensors, block: list[int], per_row: bool) -> str:
    w13, scale, hidden = tensors["w13"], tensors.get("w13_scale"), tensors["x"].shape[-1]
    if w13.dtype in (torch.bfloat16, torch.float16):
        return "bf16" if w13.dtype == torch.bfloat16 else "fp16"
    if w13.element_size() > 1 or w13.dtype == torch.float8_e5m2:
        raise ValueError(f"moecheck has no scheme for weights of {w13.dtype}")
    if scale is None:
        raise ValueError(f"weights of {w13.dtype} need w1_scale and w2_scale")
    if 2 * w13.shape[-1] == hidden:
        if scale.element_size() > 1:
            return "int4"
        return "mxfp4" if scale.shape[-1] * _MX_GROUP == hidden else "nvfp4"
    has_row_groups = block[:1] == [0] or (w13.dtype == torch.int8 and scale[0].numel() > w13.shape[1])
    if has_row_groups and not w13.is_floating_point():
        return "int8_group"
    if w13.dtype == torch.int8:
        return "int8"
    if scale.element_size() == 1:
        return "mxfp8"
    if block or (scale.dim() == 3 and scale.shape[1] != w13.shape[1] and scale[0].numel() > 2):
        return "fp8_block"
    return "fp8_channel" if per_row or scale[0].numel() == w13.shape[1] else "fp8_tensor"


def canonical_scales(tensors: Tensors, scheme: str) -> None:
    """Gives the scales and zero points the shapes and types of docs/ops.md."""
    weights, activations = formats_of(scheme)
    for name in ("w13", "w2"):
        experts, rows = tensors[name].shape[:2]
        scale = tensors.get(f"{name}_scale")
        if (
            scale is not None
            and weights in ("fp8_channel", "int8")
            and scale.numel() in (experts, experts * rows)
        ):
            tensors[f"{name}_scale"] = scale.float().reshape(experts, -1).expand(experts, rows)
        elif scale is not None and weights == "fp8_tensor":
            tensors[f"{name}_scale"] = scale.float().reshape(experts, -1).squeeze(1)
        elif scale is not None and weights == "fp8_block":
            tensors[f"{name}_scale"] = scale.float()
        if weights == "int8_group" and tensors[name].dtype == torch.uint8:
            tensors[name] = (tensors[name] ^ UINT8_ZERO).view(torch.int8)
        zero = tensors.get(f"{name}_zero")
        if zero is not None and weights != "int4":
            raise ValueError(f"{scheme} has no zero points")
        if zero is not None and 2 * zero.shape[1] == rows:  # two rows to a byte
            tensors[f"{name}_zero"] = torch.stack((zero & 15, zero >> 4), dim=2).flatten(1, 2)
        tensors[name] = as_codes(tensors[name])
    for name in {"x_scale", "act_scale"} & tensors.keys():
        values = tensors[name].float().flatten().unique()
        if len(values) != 1 or activations not in _STATIC_ACTIVATIONS:
            raise ValueError(
                f"a static scale must be one value, for fp8_tensor or nvfp4 activations; this is {scheme}"
            )
        tensors[name] = values
