"""SGLang 1.0.1: silu_and_mul_clamp, which a FusedMoE with swiglu_limit calls, rounds fp16 input to bf16.

The Triton runner calls it when there is no expert parallelism.
"""

import torch
from sglang.kernels.ops.activation.silu_and_mul_clamp import silu_and_mul_clamp

torch.manual_seed(0)
z = torch.randn(64, 256, device="cuda").half()
out = torch.empty(64, 128, device="cuda").half()
silu_and_mul_clamp(z, out, 10.0)

for name, inputs in (("as given", z), ("rounded to bf16", z.bfloat16())):
    gate, up = inputs.float().chunk(2, dim=1)
    expected = (torch.nn.functional.silu(gate.clamp(max=10)) * up.clamp(-10, 10)).half()
    print(f"with the input {name}, {(out == expected).float().mean():.0%} of the outputs are equal")
