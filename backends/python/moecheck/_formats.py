"""A scheme's name as its two formats. docs/ops.md lists them."""

from typing import NamedTuple


class Formats(NamedTuple):
    weights: str
    activations: str


FP8_WEIGHTS = ("fp8_tensor", "fp8_channel", "fp8_block")
INTEGER_GROUPS = ("int4", "int8_group")
_WEIGHTS = (*FP8_WEIGHTS, "mxfp8", "mxfp4", "nvfp4", "int8", *INTEGER_GROUPS)
_ACTIVATIONS = (
    *("a16", "fp8_tensor", "fp8_token", "fp8_block"),
    *("mxfp8", "mxfp4", "nvfp4", "nvfp4_token", "int8"),
)
_SHORT_NAMES = {
    Formats("bf16", "a16"): "bf16",
    Formats("fp16", "a16"): "fp16",
    Formats("fp8_channel", "fp8_token"): "fp8_channel",
    Formats("mxfp4", "mxfp8"): "mxfp4_a8",
    Formats("int4", "fp8_token"): "int4_a8",
    Formats("nvfp4", "nvfp4_token"): "nvfp4_token",
    **{Formats(name, name): name for name in _WEIGHTS if name in _ACTIVATIONS},
}
_BY_NAME = {
    **{f"{one}_{other}": Formats(one, other) for one in _WEIGHTS for other in _ACTIVATIONS},
    **{name: formats for formats, name in _SHORT_NAMES.items()},
}


def formats_of(scheme: str) -> Formats:
    """Splits a scheme into the formats of its weights and activations: "int4_a8" is ("int4", "fp8_token")."""
    if (formats := _BY_NAME.get(scheme.lower().removesuffix("_fnuz"))) is None:
        raise ValueError(f"unknown scheme {scheme!r}; `moecheck list schemes` has them")
    return formats


def scheme_of(formats: Formats) -> str:
    """The name that parameters and results use."""
    return _SHORT_NAMES.get(formats, "_".join(formats))
