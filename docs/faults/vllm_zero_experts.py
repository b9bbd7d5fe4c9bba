"""vLLM 0.36.0: two faults of zero experts.

Their kernel is launched for hidden // 256 blocks of 256 columns, so it adds nothing to the rest. And their
slots go on to expert 0 with a weight of 0, so a value of that expert that is not finite spoils the token.
"""

import torch
from vllm_common import DEVICE, EXPERTS, checkpoint, layer, tokens_of

# Every token takes both of two zero experts, with half its weight each, so the output should be x.
logits = torch.tensor([-30.0] * EXPERTS + [0.0, 0.0]).repeat(16, 1)
options = {"zero_expert_type": "identity", "e_score_correction_bias": torch.zeros(EXPERTS + 2, device=DEVICE)}
for hidden, first_expert in ((512, 1.0), (384, 1.0), (512, torch.inf)):
    tensors = checkpoint(lambda name, rows, cols: {"weight": torch.randn(rows, cols) / 16}, hidden)
    tensors["0.down_proj.weight"] *= first_expert
    out = layer("triton", None, tensors, hidden, **options)(logits=logits).cpu()
    wrong = (out != tokens_of(16, hidden)[0].bfloat16()).any(dim=0)
    print(f"{hidden=}, expert 0 times {first_expert}: {int(wrong.sum())} columns are not x")
