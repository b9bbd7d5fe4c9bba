"""Steps from canonical weights to what a framework holds once it has loaded a checkpoint."""

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import require
from moecheck.tensors import typed

FP8_SCHEMES = ("fp8_tensor", "fp8_channel", "fp8_block")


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
    """With the shared expert fused, FP8 weights in their dtype, and a last axis of 1 on scales per row."""
    loaded = with_fused_shared(weights, params)
    for name in ("w13", "w2"):
        if params["scheme"] in (*FP8_SCHEMES, "mxfp8"):
            loaded[name] = typed(loaded, params, name)
        if params["scheme"] in ("fp8_channel", "int8"):
            loaded[f"{name}_scale"] = loaded[f"{name}_scale"].unsqueeze(-1)
    return loaded


def for_triton(weights: Tensors, params: Params) -> Tensors:
    """The Triton kernel of vLLM and SGLang reads the zero points of two rows from one byte."""
    loaded = as_loaded(weights, params)
    for name in {"w13_zero", "w2_zero"} & loaded.keys():
        loaded[name] = (loaded[name][:, 0::2] | (loaded[name][:, 1::2] << 4)).contiguous()
    return loaded


def block_shape_of(params: Params) -> list[int] | None:
    return {"fp8_block": [128, 128], "int4_a16": [0, params.get("group_size", 0)]}.get(params["scheme"])


def interleave_halves(tensor: torch.Tensor) -> torch.Tensor:
    """[gate; up] along axis 1 becomes g0, u0, g1, u1, as in gpt-oss."""
    return torch.stack(tensor.chunk(2, dim=1), dim=2).flatten(1, 2)


def swap_halves(tensor: torch.Tensor) -> torch.Tensor:
    """[gate; up] along axis 1 becomes [up; gate]."""
    return torch.cat(tensor.chunk(2, dim=1)[::-1], dim=1)


def require_native_fp8(params: Params) -> None:
    """The frameworks choose their FP8 format by the device: e4m3fnuz on gfx94x, else e4m3fn."""
    fnuz = torch.version.hip is not None and "gfx94" in torch.cuda.get_device_properties().gcnArchName
    fits = params["scheme"] not in FP8_SCHEMES or bool(params.get("fnuz")) == fnuz
    require(fits, f"FP8 on this device is {'e4m3fnuz' if fnuz else 'e4m3fn'}")
