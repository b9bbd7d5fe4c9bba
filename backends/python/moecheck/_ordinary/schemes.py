"""Tells a scheme from the weights' dtype and the shapes of their scales."""

from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck._dtypes import as_codes
from moecheck.adapters._weights import FP8_SCHEMES

# Each flag, with the schemes that it stands for.
FLAGS = {
    "use_fp8_w8a8": (*FP8_SCHEMES, "mxfp8"),
    "use_int8_w8a8": ("int8",),
    "use_int4_w4a16": ("int4_a16",),
    "use_mxfp4_w4a4": ("mxfp4",),
    "use_mxfp4_w4a8": ("mxfp4_a8",),
    "use_mxfp4_w4a16": ("mxfp4_a16",),
    "use_nvfp4_w4a4": ("nvfp4",),
    "use_int8_w8a16": (),
    "use_fp8_w8a16": (),
    "use_nvfp4_w4a16": (),
}
_OCP_SCHEMES = {"w_mxfp4_a_mxfp4": "mxfp4", "w_mxfp4": "mxfp4_a16"}
_MX_GROUP = 32


def take_scheme(tensors: Tensors, options: dict[str, Any]) -> Params:
    """Removes the options that concern it, and refuses those that contradict the tensors."""
    flags = [flag for flag in FLAGS if options.pop(flag, False)]
    for flag in flags:
        if not FLAGS[flag]:
            raise ValueError(f"moecheck has no scheme for {flag}")
    block = list(options.pop("block_shape", None) or [])
    per_row = [
        bool(options.pop(key)) for key in ("per_channel_quant", "per_act_token_quant") if key in options
    ]
    options.pop("per_out_ch_quant", None)  # the scales' shape tells
    ocp = options.pop("ocp_mx_scheme", None)
    if ocp is not None and ocp not in _OCP_SCHEMES:
        raise ValueError(f"moecheck has no scheme for ocp_mx_scheme={ocp!r}")
    scheme = (
        options.pop("scheme", None) or _OCP_SCHEMES.get(ocp) or _inferred(tensors, flags, block, any(per_row))
    )
    for flag in flags:
        if scheme not in FLAGS[flag]:
            raise ValueError(f"{flag} is set, but the weights and their scales are those of {scheme}")
    if scheme == "fp8_block" and block not in ([], [128, 128]):
        raise ValueError(f"fp8_block has blocks of 128 by 128, not block_shape={block}")
    params: Params = {"scheme": scheme}
    if options.pop("fnuz", False) or tensors["w13"].dtype == torch.float8_e4m3fnuz:
        params["fnuz"] = True
    if "group_size" in options:
        params["group_size"] = options.pop("group_size")
    return params


def _inferred(tensors: Tensors, flags: list[str], block: list[int], per_row: bool) -> str:
    w13, scale, hidden = tensors["w13"], tensors.get("w13_scale"), tensors["x"].shape[-1]
    if w13.dtype in (torch.bfloat16, torch.float16):
        return "bf16" if w13.dtype == torch.bfloat16 else "fp16"
    if w13.element_size() > 1 or w13.dtype == torch.float8_e5m2:
        raise ValueError(f"moecheck has no scheme for weights of {w13.dtype}")
    if scale is None:
        raise ValueError(f"weights of {w13.dtype} need w1_scale and w2_scale")
    if 2 * w13.shape[-1] == hidden:
        if scale.element_size() > 1:
            return "int4_a16"
        if scale.shape[-1] * _MX_GROUP != hidden:
            return "nvfp4"
        if not flags:
            raise ValueError(
                "MXFP4 weights go with several activations: pass scheme='mxfp4', 'mxfp4_a8' or 'mxfp4_a16'"
            )
        return FLAGS[flags[0]][0]
    if w13.dtype == torch.int8:
        return "int8"
    if scale.element_size() == 1:
        return "mxfp8"
    if block or (scale.dim() == 3 and scale.shape[1] != w13.shape[1] and scale[0].numel() > 2):
        return "fp8_block"
    return "fp8_channel" if per_row or scale[0].numel() == w13.shape[1] else "fp8_tensor"


def canonical_scales(tensors: Tensors, scheme: str) -> None:
    """Gives the scales and zero points the shapes and types of docs/ops.md."""
    for name in ("w13", "w2"):
        experts, rows = tensors[name].shape[:2]
        scale = tensors.get(f"{name}_scale")
        if (
            scale is not None
            and scheme in ("fp8_channel", "int8")
            and scale.numel() in (experts, experts * rows)
        ):
            tensors[f"{name}_scale"] = scale.float().reshape(experts, -1).expand(experts, rows)
        elif scale is not None and scheme == "fp8_tensor":
            tensors[f"{name}_scale"] = scale.float().reshape(experts, -1).squeeze(1)
        elif scale is not None and scheme == "fp8_block":
            tensors[f"{name}_scale"] = scale.float()
        zero = tensors.get(f"{name}_zero")
        if zero is not None and 2 * zero.shape[1] == rows:  # two rows to a byte
            tensors[f"{name}_zero"] = torch.stack((zero & 15, zero >> 4), dim=2).flatten(1, 2)
        tensors[name] = as_codes(tensors[name])
    for name in {"x_scale", "act_scale"} & tensors.keys():
        values = tensors[name].float().flatten().unique()
        if len(values) != 1 or scheme not in ("fp8_tensor", "nvfp4"):
            raise ValueError(
                f"a static activation scale must be one value, in fp8_tensor or nvfp4; this is {scheme}"
            )
        tensors[name] = values
