"""Hands a checkpoint's tensors to the layer's own loader."""

from typing import Any

import torch

from moecheck._declaration import Tensors
from moecheck.adapters._options import require
from moecheck.adapters._weights import interleave_halves
from moecheck.adapters.sglang_layer.checkpoint import shards_of
from moecheck.adapters.sglang_layer.plan import Plan


def load(layer: Any, stored: Tensors, plan: Plan) -> None:
    """`stored` is from checkpoint.tensors_of()."""
    for name, tensor in stored.items():
        parameter = getattr(layer, name)
        if plan.form.method == "mxfp4" and _fits_whole(name, parameter, tensor, plan):
            whole = interleave_halves(tensor) if plan.interleaved and name.startswith("w13") else tensor
            parameter.weight_loader(parameter, whole, name, None, None)
        elif name == "w2_weight_bias":
            layer.weight_loader_fused(parameter, tensor, name, "w2")  # the other loader takes only matrices
        else:
            _load_by_expert(name, parameter, tensor, plan)
    layer.quant_method.process_weights_after_loading(layer)


def _fits_whole(name: str, parameter: torch.Tensor, tensor: torch.Tensor, plan: Plan) -> bool:
    """Loading all experts at once pads at the end. That misplaces up, unless it alternates with gate."""
    return plan.interleaved or name.startswith("w2") or parameter.shape[1] == tensor.shape[1]


def _load_by_expert(name: str, parameter: Any, tensor: torch.Tensor, plan: Plan) -> None:
    spec = plan.spec
    if name in ("w13_weight", "w2_weight"):
        axis = 2 if name == "w13_weight" else 1
        require(
            parameter.shape[axis] == tensor.shape[axis], f"{plan.method} pads hidden, and its loader cannot"
        )
    first = spec.ep_rank * spec.held
    rows = dict(zip((*range(first, first + spec.held), *[spec.slots] * spec.shared), tensor, strict=True))
    if name.endswith("input_scale"):  # some methods take the largest over all ranks
        # A rounded scale is no worse, but gives other codes, and no profile can declare it.
        is_kept = torch.equal(tensor.to(parameter.dtype).to(tensor.dtype), tensor)
        require(is_kept, f"{plan.method} would round the static scales to {parameter.dtype}")
        rows = dict.fromkeys(range(spec.slots + spec.shared), tensor[0])
    for expert, row in rows.items():
        for shard, part in shards_of(name, row, spec, plan.form).items():
            parameter.weight_loader(parameter, part, name, shard, expert)
