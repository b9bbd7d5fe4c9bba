"""A case's weights as a checkpoint's tensors, and their way through vLLM's loader."""

from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import require
from moecheck.adapters._weights import FP8_SCHEMES, interleave_halves, with_fused_shared
from moecheck.adapters.vllm_layer.spec import Spec

_E4M3 = torch.float8_e4m3fn
_BY_ROW = ("fp8_channel", "int8")


def load(experts: Any, spec: Spec, weights: Tensors, params: Params) -> None:
    """Hands each tensor to its parameter's own loader. `experts` is the layer's RoutedExperts."""
    weights = with_fused_shared(weights, params)
    held = _global_ids(experts, spec, weights)
    for name, stacked in _tensors(spec, weights, params).items():
        if name.endswith("_bias") and not hasattr(experts, name):
            continue  # as its load_weights does, though the layer took has_bias
        parameter = getattr(experts, name)
        if spec.is_gpt_oss:
            rows = interleave_halves(stacked) if name.startswith("w13") else stacked
            _hand_over(parameter, rows, name, None, None)
            continue
        # Some kernels want the input scales of every rank's experts.
        is_global = name.endswith("input_scale") and len(parameter) == spec.experts
        for index, expert in enumerate(range(spec.experts) if is_global else held):
            own = stacked[index % len(stacked)]
            for shard, part in _shards(spec, name, own).items():
                _hand_over(parameter, _among_ranks(spec, name, part), name, shard, expert)


def _global_ids(experts: Any, spec: Spec, weights: Tensors) -> list[int]:
    if "expert_map" not in weights:
        return list(range(spec.experts))
    ours, theirs = weights["expert_map"].tolist(), experts.expert_map_manager.expert_map.tolist()
    require(ours == theirs, "vLLM places the experts otherwise: round_robin needs a router with groups")
    return sorted((expert for expert, index in enumerate(ours) if index >= 0), key=ours.__getitem__)


def _hand_over(
    parameter: Any, tensor: torch.Tensor, name: str, shard: str | None, expert: int | None
) -> None:
    if not parameter.weight_loader(parameter, tensor, name, shard, expert, return_success=True):
        raise RuntimeError(f"vLLM's loader skipped {name} of expert {expert}")


def _tensors(spec: Spec, weights: Tensors, params: Params) -> Tensors:
    """Returns the weights by the names of vLLM's parameters, with experts along the first axis."""
    # vLLM reads e4m3fn checkpoints everywhere. For e4m3fnuz it keeps the bits, and doubles the scales.
    factor = 0.5 if params.get("fnuz") else 1
    tensors: Tensors = {}
    for matrix, bias, input_scale in (("w13", "b13", "x_scale"), ("w2", "b2", "act_scale")):
        parts = _matrix(spec, weights, matrix)
        if input_scale in weights:
            parts["input_scale"] = weights[input_scale]
        if factor != 1:
            parts |= {name: tensor * factor for name, tensor in parts.items() if "scale" in name}
        if bias in weights:
            parts["bias"] = weights[bias]
        tensors |= {f"{matrix}_{name}": tensor for name, tensor in parts.items()}
    return tensors


def _matrix(spec: Spec, weights: Tensors, matrix: str) -> Tensors:
    codes, scale = weights[matrix], weights.get(f"{matrix}_scale")
    if scale is None:
        return {"weight": codes}
    if spec.formats.weights in (*FP8_SCHEMES, "mxfp8"):
        codes = codes.view(_E4M3)
    if spec.formats.weights in _BY_ROW:
        scale = scale[..., None]
    match spec.formats:
        case ("fp8_block", _):
            return {"weight": codes, "weight_scale_inv": scale}
        case ("int8" | "int8_group", "a16"):
            # Packed codes are unsigned, with 128 for zero.
            return {"weight_packed": _words(codes.view(torch.uint8) ^ 0x80), "weight_scale": scale}
        case ("mxfp4", "mxfp4" | "fp8_block"):
            return {"weight_packed": codes, "weight_scale": scale}
        case ("nvfp4", _):
            second = weights[f"{matrix}_scale2"]
            return {"weight": codes, "weight_scale": scale.view(_E4M3), "weight_scale_2": second}
        case ("int4", _):
            parts = {"weight_packed": _words(codes), "weight_scale": scale}
            if spec.zero_points:
                # An int32 holds the zero points of eight rows.
                zeros = weights[f"{matrix}_zero"].mT
                parts["weight_zero_point"] = _words(zeros[..., 0::2] | (zeros[..., 1::2] << 4)).mT
            return parts
        case _:
            return {"weight": codes, "weight_scale": scale}


def _words(codes: torch.Tensor) -> torch.Tensor:
    return codes.flatten().view(torch.int32).view(*codes.shape[:-1], -1)


def _shards(spec: Spec, name: str, tensor: torch.Tensor) -> Tensors:
    """One expert's tensor by the checkpoint's projections: w1 is the gate, w3 up and w2 down."""
    if name.startswith("w2"):
        return {"w2": tensor}
    if not spec.is_gated:
        return {"w1": tensor}
    gate, up = (tensor, tensor) if tensor.dim() == 0 else tensor.chunk(2)
    return {"w1": gate, "w3": up}


def _among_ranks(spec: Spec, name: str, part: torch.Tensor) -> torch.Tensor:
    """The whole layer's tensor, from which the loader must cut this rank's part. The others' are zero."""
    is_down = name.startswith("w2")
    by_row = name.endswith("bias") or (name.endswith("scale") and spec.formats.weights in _BY_ROW)
    is_split = not (is_down and by_row) and (part.dim() == 2 or name.endswith("bias"))
    if spec.tensor_ranks == 1 or not is_split:
        return part
    parts = [part if rank == spec.rank else torch.zeros_like(part) for rank in range(spec.ranks)]
    return torch.cat(parts, dim=int(is_down))
