"""Zero experts are no part of FusedMoE: LongCat's block adds them around it."""

from types import SimpleNamespace
from typing import Any

import torch

from moecheck.adapters.sglang_layer.spec import Spec


def around(layer: Any, x: torch.Tensor, routes: Any, spec: Spec, factor: float) -> Any:
    """That block's own forward, with `routes` in place of its router and `layer` as its experts."""
    from sglang.srt.models.longcat_flash import LongcatFlashMoE

    # It overwrites them, and they may be the caller's.
    own_routes = (routes.topk_weights.clone(), routes.topk_ids.clone(), routes.router_logits)
    block = SimpleNamespace(
        router=lambda _: None,
        topk=lambda *_: own_routes,
        experts=layer,
        num_experts=spec.experts,
        zero_expert_type="identity",
        routed_scaling_factor=factor,
    )
    return LongcatFlashMoE.forward(block, x)
