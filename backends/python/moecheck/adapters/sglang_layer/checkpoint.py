"""A case's weights as the tensors of a checkpoint that SGLang can serve."""

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._weights import FP8_SCHEMES, with_fused_shared
from moecheck.adapters.sglang_layer.formats import Format
from moecheck.adapters.sglang_layer.spec import Spec

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # of the eight values in a word


def tensors_of(weights: Tensors, params: Params, spec: Spec, form: Format) -> Tensors:
    """By parameter, with one row for each expert of this rank. Gate and up are still one tensor."""
    weights = with_fused_shared(weights, params)
    stored = {}
    for matrix, bias, input_scale in (("w13", "b13", "x_scale"), ("w2", "b2", "act_scale")):
        for end, (name, dtype) in form.parameters.items():
            own = weights[matrix + end]
            tensor = _scales(own, spec, form) if end == "_scale" else _codes(own, end, spec, form)
            stored[f"{matrix}_{name}"] = tensor if dtype is None else tensor.view(dtype)
        if spec.biases:
            stored[f"{matrix}_weight_bias"] = weights[bias]
        if spec.static_scales:
            stored[f"{matrix}_input_scale"] = weights[input_scale].expand(len(weights["w2"]))
    if params.get("fnuz") and spec.scheme in FP8_SCHEMES:
        # Checkpoints are e4m3fn. The loader keeps the bytes, whose values halve, and doubles the scales.
        stored = {name: tensor / 2 if "scale" in name else tensor for name, tensor in stored.items()}
    return stored


def _scales(tensor: torch.Tensor, spec: Spec, form: Format) -> torch.Tensor:
    if spec.formats.weights in ("fp8_channel", "int8"):
        return tensor.unsqueeze(-1)
    return tensor.mT if form.is_transposed else tensor


def _codes(tensor: torch.Tensor, end: str, spec: Spec, form: Format) -> torch.Tensor:
    if form.method == "awq":
        return _for_awq(tensor, end)
    if form.method == "w4afp8":
        return tensor ^ 0x88  # each nibble in two's complement, and not with 8 added
    if spec.scheme in ("int8_a16", "int8_group_a16"):
        words = (tensor.view(torch.uint8) ^ 0x80).view(torch.int32)  # with 128 added
        return words.mT if form.is_transposed else words
    return tensor


def _for_awq(tensor: torch.Tensor, end: str) -> torch.Tensor:
    """AWQ packs eight outputs into a word."""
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
        parts = dict(zip(("w1", "w3"), tensor.chunk(2, dim=int(form.is_transposed)), strict=True))
    return {
        shard: part.reshape(()) if part.shape == (1,) else part.contiguous() for shard, part in parts.items()
    }
