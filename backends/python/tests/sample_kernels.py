"""Backends for the tests. Each tactic is one way to behave, since one worker then serves them all."""

import ctypes
import os
import signal
import time

import fake_device  # noqa: F401
import torch

import moecheck
from moecheck.tensors import dequantized


def layer(tensors, params):
    """Dense over the experts, so that it can be captured in a graph."""
    x, ids = tensors["x"], tensors["topk_ids"]
    out = 0
    for expert in range(params["experts"]):
        z = x.float() @ dequantized(tensors, params, "w13", expert).T
        gate, up = z[:, : params["intermediate"]], z[:, params["intermediate"] :]
        h = (torch.nn.functional.silu(gate) * up).to(x.dtype).float()
        y = h @ dequantized(tensors, params, "w2", expert).T
        routes = tensors["topk_weights"][:, :, None] * y[:, None, :]
        out = out + torch.where((ids == expert)[:, :, None], routes, 0).sum(1)
    return out.to(x.dtype)


def doubled(tensors, params):
    return 2 * layer(tensors, params)


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


def past_the_end(tensor):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel())


def skip_last_row(out):
    result = torch.empty_like(out)
    result[:-1] = out[:-1]
    return result


def refuse():
    raise NotImplementedError("not on Tuesdays")


RETURNS = {
    "tensor": lambda out, _: out,
    "dict": lambda out, _: {"out": out, "act": None},
    "dlpack": lambda out, _: OnlyDLPack(out),
    "strided": lambda out, _: out.T.contiguous().T,
    "float32": lambda out, _: out.float(),
    "shape": lambda out, _: out[1:],
    "tuple": lambda out, _: (out,),
    "nothing": lambda out, _: None,
    "raises": lambda out, _: {}["missing"],
    "refuses": lambda out, _: refuse(),
    "skips_row": lambda out, _: skip_last_row(out),
    "changes_x": lambda out, tensors: tensors["x"].copy_(out),
    "overruns_weight": lambda out, tensors: (past_the_end(tensors["w2"]).zero_(), out)[1],
    "segfault": lambda out, _: os.kill(os.getpid(), signal.SIGSEGV),
}


@moecheck.backend(tactics=list(RETURNS))
def returning(tensors, params):
    return RETURNS[params["tactic"]](layer(tensors, params), tensors)


def hanging(tensors, params):
    time.sleep(1000)


def halve_w2(weights, params):
    assert "x" not in weights
    return {"w13": weights["w13"], "half_w2": weights["w2"].mul_(0.5)}


def small_only(tensors, params):
    if tensors["x"].shape[0] > 100:
        raise NotImplementedError("at most 100 tokens")


@moecheck.backend(
    name="acme",
    requires=["json"],
    tactics=["right", "overrun", "workspace_overrun"],
    accept=small_only,
    prepare=halve_w2,
    profile=lambda tensors, params: {"name": "acme-sums", "combine": "f32"},
    hidden_multiple=32,
    output_buffers=True,
    workspace=lambda tensors, params: 4 * len(tensors["x"]) + 1,
)
def declared(tensors, params):
    tensors["out"].copy_(layer({**tensors, "w2": 2 * tensors["half_w2"]}, params))
    if params["tactic"] != "right":
        past_the_end(tensors["out" if params["tactic"] == "overrun" else "workspace"]).zero_()


@moecheck.backend(device="hpu", transfer=torch.clone, in_place=True, tactics=["capturable", "reads_on_host"])
def on_device(tensors, params):
    if params["tactic"] == "reads_on_host":
        tensors["topk_ids"].sum().item()
    out = layer(tensors, params)
    moecheck.mark("layer")
    return tensors["x"].copy_(out)


@moecheck.backend(profile="exact")
def the_reference(tensors, params):
    return moecheck.reference(tensors, params)


@moecheck.backend(accept=lambda tensors, params: params["op"] == "moe_layer")
def checks_dequantized(tensors, params):
    """Skips the quantization of activations, which a case on a lattice cannot notice."""
    dtype = tensors["x"].dtype
    plain = {name: tensors[name] for name in ("x", "topk_ids", "topk_weights")}
    plain |= {name: dequantized(tensors, params, name).to(dtype) for name in ("w13", "w2")}
    return layer(plain, {**params, "scheme": "bf16"})


needs_library = moecheck.backend(requires=["no_such_library"])(layer)
needs_device = moecheck.backend(device="xpu")(layer)

workspaces = []


@moecheck.backend(device="hpu", transfer=torch.clone)
def growing_workspace(tensors, params):
    """Replaces its workspace when a call needs more. A graph keeps only its address."""
    size = tensors["x"].numel()
    if not workspaces or len(workspaces[0]) < size:
        workspaces[:] = [torch.empty(size, dtype=torch.uint8)]
    by_address = (ctypes.c_uint8 * size).from_address(workspaces[0].data_ptr())
    if size:
        torch.frombuffer(by_address, dtype=torch.uint8).zero_()
    return layer(tensors, params)


answers = {}


@moecheck.backend(device="hpu", transfer=torch.clone, graphs=False)
def remembers(tensors, params):
    """Its answer is right as long as x holds what it did in the first call."""
    key = tensors["x"].data_ptr()
    if key not in answers:
        answers[key] = layer(tensors, params), tensors["x"]  # so that no later buffer gets its address
    return answers[key][0].clone()
