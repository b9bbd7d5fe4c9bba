"""Steps from canonical weights to what a framework holds once it has loaded a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck._formats import FP8_WEIGHTS, formats_of
from moecheck.adapters._options import require
from moecheck.tensors import typed

# Each is named after its weights.
FP8_SCHEMES = FP8_WEIGHTS


def with_fused_shared(weights: Tensors, params: Params) -> Tensors:
    """A fused shared expert becomes this rank's last expert, under the id E."""
    if not params.get("shared_fused"):
        return dict(weights)
    fused = {name: tensor for name, tensor in weights.items() if not name.startswith("shared_")}
    for name, tensor in list(fused.items()):
        if f"shared_{name}" in weights:
            fused[name] = torch.cat((tensor, weights[f"shared_{name}"].reshape(1, *tensor.shape[1:])))
        elif name in ("b13", "b2"):
            fused[name] = torch.cat((tensor, torch.zeros_like(tensor[:1])))
        elif name == "expert_map":
            fused[name] = torch.nn.functional.pad(tensor, (0, 1), value=len(weights["w2"]))
    return fused


def as_loaded(weights: Tensors, params: Params) -> Tensors:
    """Fuses the shared expert, views FP8 weights in their dtype, and gives row scales a last axis of 1."""
    loaded, form = with_fused_shared(weights, params), formats_of(params["scheme"]).weights
    for name in ("w13", "w2"):
        if form in (*FP8_WEIGHTS, "mxfp8"):
            loaded[name] = typed(loaded, params, name)
        if form in ("fp8_channel", "int8"):
            loaded[f"{name}_scale"] = loaded[f"{name}_scale"].unsqueeze(-1)
    return loaded


def interleave_halves(tensor: torch.Tensor) -> torch.Tensor:
    """[gate; up] along axis 1 becomes g0, u0, g1, u1, as in gpt-oss."""
    return torch.stack(tensor.chunk(2, dim=1), dim=2).flatten(1, 2)


def swap_halves(tensor: torch.Tensor) -> torch.Tensor:
    """[gate; up] along axis 1 becomes [up; gate]."""
    return torch.cat(tensor.chunk(2, dim=1)[::-1], dim=1)


def require_native_fp8(params: Params) -> None:
    """The frameworks choose their FP8 format by the device: e4m3fnuz on gfx94x, else e4m3fn."""
    fnuz = torch.version.hip is not None and "gfx94" in torch.cuda.get_device_properties().gcnArchName
    fits = formats_of(params["scheme"]).weights not in FP8_WEIGHTS or bool(params.get("fnuz")) == fnuz
    require(fits, f"FP8 on this device is {'e4m3fnuz' if fnuz else 'e4m3fn'}")


def first_local_expert(weights: Tensors) -> int:
    """Some libraries are told only the first expert of a rank, and a count."""
    if "expert_map" not in weights:
        return 0
    held = (weights["expert_map"] >= 0).nonzero().flatten().tolist()
    first = int(held[0]) if held else 0
    in_order = weights["expert_map"][first : first + len(held)].tolist() == list(range(len(held)))
    require(held and in_order, "a rank's experts must be consecutive")
    return first


def load_experts(layer: Any, weights: Tensors, parameters: Mapping[str, str], first_id: int = 0) -> None:
    """Hands each matrix to the layer's own loader, as from a checkpoint, where gate and up are apart.

    `parameters` gives the layer's name for each of the weights.
    """
    for name, parameter_name in parameters.items():
        parameter = getattr(layer, parameter_name)
        for expert, tensor in enumerate(weights[name], first_id):
            if parameter_name.startswith("w2"):
                shards = {"w2": tensor}
            else:
                halves = (tensor, tensor) if tensor.numel() == 1 else tensor.chunk(2)
                shards = dict(zip(("w1", "w3"), halves, strict=True))
            for shard, part in shards.items():
                scalar_or_matrix = part.reshape(()) if part.dim() == 1 else part
                parameter.weight_loader(parameter, scalar_or_matrix, parameter_name, shard, expert)


def router_weights(weights: Tensors) -> Tensors:
    return {name: weights[name] for name in ("bias", "router_weight", "router_bias") if name in weights}
