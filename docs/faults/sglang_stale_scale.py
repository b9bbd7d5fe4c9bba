"""SGLang 1.0.1: with dynamic per-tensor FP8, a FusedMoE's output depends on what freed memory held.

The scale of the activation is taken over a torch.empty buffer, and under expert parallelism the rows of
other ranks' experts are never written.
"""

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

publish(ServerArgs(model_path="dummy", tp_size=2, ep_size=2), role="test", ranks=SpawnRanks(world_rank=0))
get_parallel().override_permanently(tp_group=None)
initialize_moe_config()
torch.set_default_device("cuda")
torch.manual_seed(0)

config = Fp8Config(is_checkpoint_fp8_serialized=True)
layer = FusedMoE(
    8, 256, 128, layer_id=0, top_k=2, params_dtype=torch.bfloat16, quant_config=config, inplace=False
)
for parameter in (layer.w13_weight, layer.w2_weight):
    parameter.copy_(torch.randn(parameter.shape) / 16)
layer.quant_method.process_weights_after_loading(layer)
x = torch.randn(40, 256).bfloat16()
weights, ids = torch.rand(40, 8).topk(2)

for stale in (0.0, 1e9):
    blocks = [torch.full((40 * 2, 128), stale, dtype=torch.bfloat16) for _ in range(256)]
    del blocks  # torch's allocator hands them out again
    out = layer(x, StandardTopKOutput(weights, ids.int(), weights))
    print(f"freed memory held {stale:g}: the output's norm is {out.float().norm():.4g}")
