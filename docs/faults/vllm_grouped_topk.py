"""vLLM 0.36.0: with a bias, grouped_topk gives wrong weights for very negative logits.

Its kernel takes the sigmoid as 0.5 * tanh(0.5 * logit) + 0.5, which cancels.
"""

import torch
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import fused_grouped_topk

torch.manual_seed(0)
x, bias = torch.zeros(64, 8, device="cuda"), torch.rand(32, device="cuda")
for centre in (0, -12, -15, -17):
    logits = centre + torch.rand(64, 32, device="cuda")
    weights, ids = fused_grouped_topk(
        x,
        logits,
        4,
        True,
        e_score_correction_bias=bias,
        num_expert_group=4,
        topk_group=2,
        scoring_func="sigmoid",
    )
    scores = logits.double().sigmoid().gather(1, ids.long())
    error = (weights / (scores / scores.sum(dim=1, keepdim=True)) - 1).abs().max().item()
    print(f"logits near {centre}: weights are off by up to {error:.2%}")
