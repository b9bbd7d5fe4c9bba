"""vLLM 0.36.0: four faults of the function fused_experts, which FusedMoEFactory's layer does not call.

1. With dynamic per-tensor FP8 and expert parallelism, the scale of h covers rows that are never written.
2. gemm1_clamp_limit is not passed on.
3. Small W4A16 batches go to moe_wna16_gemm, which takes tiles of 1, 2, 4 or 8 groups, but vLLM picks other
   divisors of the width too.
4. moe_sum on an empty tensor leaves a CUDA error pending.
"""

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig, int4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

torch.manual_seed(0)
torch.set_default_device("cuda")
H, W = 288, 160
w13, w2 = torch.randn(4, 2 * W, H).bfloat16(), torch.randn(4, H, W).bfloat16()


def call(tokens, w13, w2, **options):
    torch.manual_seed(1)
    weights, ids = torch.rand(tokens, 4).topk(2)
    return fused_experts(torch.randn(tokens, H).bfloat16(), w13, w2, weights, ids.int(), **options)


def outcome(step):
    try:
        step()
        torch.ones(1).add_(1).item()
    except RuntimeError as error:
        return str(error).splitlines()[0][:120]
    return "runs"


clamped = call(8, w13, w2, quant_config=FusedMoEQuantConfig.make(gemm1_clamp_limit=1.0))
print("a clamp at 1 changes nothing:", torch.equal(clamped, call(8, w13, w2)))

# The dynamic scale of h also covers the rows of other ranks' routes, which are never written.
fp8 = FusedMoEQuantConfig.make(torch.float8_e4m3fn, w1_scale=torch.ones(2), w2_scale=torch.ones(2))
rank = {"global_num_experts": 4, "expert_map": torch.tensor([0, 1, -1, -1], dtype=torch.int32)}
held = [w[:2].to(torch.float8_e4m3fn) for w in (w13, w2)]
outputs = []
for stale in (0.0, 1e15):
    freed = [torch.full((40 * 2 * 2 * W,), stale, dtype=torch.bfloat16) for _ in range(64)]
    del freed
    outputs.append(call(40, *held, quant_config=fp8, **rank))
print("the output depends on freed memory:", not torch.equal(*outputs))

codes = [torch.randint(256, (4, *shape), dtype=torch.uint8) for shape in ((2 * W, H // 2), (H, W // 2))]
scales = [torch.ones(4, *shape).bfloat16() for shape in ((2 * W, H // 32), (H, W // 32))]
int4 = int4_w4a16_moe_quant_config(*scales, w1_zp=None, w2_zp=None, block_shape=[0, 32])
for tokens in (13, 3):
    print(
        f"W4A16 at {tokens} tokens:", outcome(lambda tokens=tokens: call(tokens, *codes, quant_config=int4))
    )

print("no tokens:", outcome(lambda: call(0, w13, w2)))
