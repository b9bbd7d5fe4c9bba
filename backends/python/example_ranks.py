"""An expert-parallel layer in plain torch: moecheck check --ranks 4 --backend python:example_ranks.py:moe"""

from typing import Any

import torch
import torch.distributed as dist

import moecheck

Tensors = dict[str, torch.Tensor]
Params = dict[str, Any]


def accept(tensors: Tensors, params: Params) -> None:
    plain = {"op": "moe_layer", "activation": "silu", "gated": True, "alpha": 1, "beta": 0}
    plain |= {"weight_on": "output", "unsummed": False, "limit": None}
    if any(params.get(key) != value for key, value in plain.items()):
        raise NotImplementedError("only plain SwiGLU layers")
    if set(tensors) != {"x", "w13", "w2", "topk_ids", "topk_weights", "expert_map"}:
        raise NotImplementedError("only 16-bit weights and given routing, on ranks")
    if params["placement"] != "round_robin" and params["experts"] % params["ranks"]:
        raise NotImplementedError("only ranks with equally many experts in a row")


def all_to_all(rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
    arrivals = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrivals, rows, received, sent)
    return arrivals


def run_experts(tensors: Tensors, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    results = torch.empty_like(rows)
    for local, (w13, w2) in enumerate(zip(tensors["w13"], tensors["w2"], strict=True)):
        served = tensors["expert_map"][ids] == local
        gate, up = (rows[served] @ w13.float().T).chunk(2, dim=-1)
        results[served] = (torch.nn.functional.silu(gate) * up).to(w2.dtype).float() @ w2.float().T
    return results


@moecheck.backend(collective=True, accept=accept)
def moe(tensors: Tensors, params: Params) -> torch.Tensor:
    x, ranks = tensors["x"], dist.get_world_size()
    # An id outside 0..E-1 means no expert.
    token, slot = torch.where((tensors["topk_ids"] >= 0) & (tensors["topk_ids"] < params["experts"]))
    ids = tensors["topk_ids"][token, slot]
    owners = ids % ranks if params["placement"] == "round_robin" else ids // len(tensors["w2"])
    order = owners.argsort(stable=True)
    token, slot, ids = token[order], slot[order], ids[order]

    # A rank without tokens takes part too: others need its experts.
    counts = owners.bincount(minlength=ranks)
    sent, received = counts.tolist(), all_to_all(counts, [1] * ranks, [1] * ranks).tolist()
    arrivals = all_to_all(x[token].float(), sent, received), all_to_all(ids, sent, received)
    results = all_to_all(run_experts(tensors, *arrivals), received, sent)

    out = torch.zeros_like(x, dtype=torch.float32)
    return out.index_add_(0, token, tensors["topk_weights"][token, slot, None] * results).to(x.dtype)
