"""Kernels for a real NVIDIA GPU, with Triton."""

import torch
import triton
import triton.language as tl
from sample_kernels import layer

import moecheck

del torch.hpu  # the fake one lacks what torch.compile asks of a device
BLOCK = 1024


@triton.jit
def copy_tiles(source, target, size, masked: tl.constexpr, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(source + places, mask=places < size, other=0)
    tl.store(target + places, values, mask=(places < size) | (not masked))


tuned_copy = triton.autotune([triton.Config({}, num_warps=n) for n in (2, 4)], key=[])(copy_tiles)


def copy(out, masked=True, kernel=copy_tiles):
    result = torch.empty_like(out)
    if out.numel():
        kernel[(triton.cdiv(out.numel(), BLOCK),)](out, result, out.numel(), masked, BLOCK)
    return result


@torch.library.custom_op("gpu_kernels::copy", mutates_args=())
def copy_op(out: torch.Tensor, masked: bool) -> torch.Tensor:
    return copy(out, masked)


copy_op.register_fake(lambda out, masked: torch.empty_like(out))

WAYS = {
    "triton": copy,
    "autotuned": lambda out: copy(out, kernel=tuned_copy),
    "custom_op": lambda out: copy_op(out, True),
    "compiled": torch.compile(lambda out: copy_op(-out, True).neg(), dynamic=True),
    "overruns": lambda out: copy(out, masked=False),
    "overruns_in_op": lambda out: copy_op(out, False),
}


@moecheck.backend(device="cuda", tactics=list(WAYS))
def declared(tensors, params):
    return WAYS[params["tactic"]](layer(tensors, params))


def plain(tensors, params):
    return layer({name: tensor.cuda() for name, tensor in tensors.items()}, params).cpu()


@moecheck.backend(device="cuda", graphs=False, tactics=["current", "default"])
def streams(tensors, params):
    out = layer(tensors, params)
    stream = torch.cuda.default_stream() if params["tactic"] == "default" else torch.cuda.current_stream()
    result = torch.empty_like(out)
    with torch.cuda.stream(stream):
        return result.copy_(out)
