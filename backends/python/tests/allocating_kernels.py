"""Kernels that use, and misuse, the memory that they get from torch."""

import ctypes

import torch
from sample_kernels import layer

import moecheck

TILE_ROWS = 64


def write(tensor, offset, size):
    """As a device's kernel would, by its address."""
    ctypes.memset(tensor.data_ptr() + offset, 0, size)


def store_tile(out, make=torch.empty_like):
    result = make(out).copy_(out)
    write(result, result.nbytes, (TILE_ROWS - len(out)) * result[0].nbytes)
    return result


def add_unwritten(out):
    """So large an allocation gets new pages, which hold zeros unless they are poisoned."""
    return out + torch.empty(1 << 25, dtype=out.dtype)[-out.numel() :].view(out.shape)


def underrun(out):
    write(torch.empty(7), -4, 4)
    return out


def grow(out):
    result = torch.empty(1, dtype=out.dtype).resize_(out.shape)
    return torch.add(out, 0, out=torch.empty(1, dtype=out.dtype)) + result.zero_()


def by_storage(out):
    """Nothing shows that the tensor lies between guards."""
    result = torch.empty_like(out)
    assert result.untyped_storage().nbytes() == out.nbytes and result.data_ptr() % 64 == 0
    result.as_strided(out.shape, out.stride(), 0).copy_(out)
    return result


library = torch.library.Library("allocating", "DEF")
for body in (store_tile, add_unwritten, grow):
    library.define(f"{body.__name__}(Tensor out) -> Tensor")
    library.impl(body.__name__, body, "CPU")
library.impl("store_tile", torch.empty_like, "Meta")
library.define("outer(Tensor out) -> Tensor")
library.impl("outer", lambda out: torch.ops.allocating.store_tile(out), "CompositeExplicitAutograd")

WAYS = {
    "grows": grow,
    "grows_in_op": torch.ops.allocating.grow,
    "by_storage": by_storage,
    "overruns": store_tile,
    "overruns_zeros": lambda out: store_tile(out, torch.zeros_like),
    "overruns_in_op": torch.ops.allocating.outer,
    "underruns": underrun,
    "reads_in_op": torch.ops.allocating.add_unwritten,
}


@moecheck.backend(tactics=list(WAYS))
def kernel(tensors, params):
    return WAYS[params["tactic"]](layer(tensors, params))
