"""A whole MoE layer in plain torch: moecheck check --backend python:example.py:moe"""

from typing import Any

import torch


def moe(tensors: dict[str, torch.Tensor], params: dict[str, Any]) -> torch.Tensor:
    wanted = {
        "op": "moe_layer",
        "activation": "silu",
        "gated": True,
        "alpha": 1,
        "beta": 0,
        "weight_on": "output",
    }
    if (
        any(params.get(key) != value for key, value in wanted.items())
        or "limit" in params
        or params["unsummed"]
    ):
        raise NotImplementedError("only plain SwiGLU layers")
    if set(tensors) != {"x", "w13", "w2", "topk_ids", "topk_weights"}:
        raise NotImplementedError("only 16-bit weights and given routing")
    x = tensors["x"]
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, (w13, w2) in enumerate(zip(tensors["w13"], tensors["w2"], strict=True)):
        token, slot = torch.where(tensors["topk_ids"] == expert)
        gate, up = (x[token].float() @ w13.float().T).chunk(2, dim=-1)
        h = (torch.nn.functional.silu(gate) * up).to(x.dtype)
        out.index_add_(0, token, tensors["topk_weights"][token, slot, None] * (h.float() @ w2.float().T))
    return out.to(x.dtype)
