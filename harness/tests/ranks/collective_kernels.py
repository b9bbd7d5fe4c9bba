"""The collective example, which checks its process group. Each tactic but the last is a fault."""

import os
import signal

import torch
import torch.distributed as dist

import example_ranks
import moecheck


def without_routes_to_rank_zero(tensors):
    ids = tensors["topk_ids"]
    return {**tensors, "topk_ids": torch.where(ids < len(tensors["w2"]), -1, ids)}


def from_next_rank(out):
    outs = [torch.empty_like(out, dtype=torch.float32) for _ in range(dist.get_world_size())]
    dist.all_gather(outs, out.float())
    return outs[(dist.get_rank() + 1) % len(outs)].to(out.dtype)


@moecheck.backend(
    collective=True, accept=example_ranks.accept, tactics=["loses", "misdelivers", "killed", "none"]
)
def moe(tensors, params):
    assert (dist.get_rank(), dist.get_world_size()) == (params["ep_rank"], params["ranks"])
    assert int(os.environ["LOCAL_RANK"]) == params["ep_rank"]
    fault = params["tactic"] if dist.get_rank() == 1 else None
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    out = example_ranks.moe(without_routes_to_rank_zero(tensors) if fault == "loses" else tensors, params)
    return from_next_rank(out) if params["tactic"] == "misdelivers" else out
