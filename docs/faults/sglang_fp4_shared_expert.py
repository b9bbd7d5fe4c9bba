"""SGLang 1.0.1: in an FP8 checkpoint with FP4 experts, the scales of a fused FP4 shared expert are dropped.

The loader takes them for those of an FP8 shared expert, and waits for weights that never come.
"""

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

publish(
    ServerArgs(model_path="dummy", moe_runner_backend="marlin"), role="test", ranks=SpawnRanks(world_rank=0)
)
get_parallel().override_permanently(tp_group=None)
initialize_moe_config()
torch.set_default_device("cuda")

config = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128], is_fp4_experts=True)
layer = FusedMoE(
    9,
    256,
    128,
    layer_id=0,
    top_k=3,
    num_fused_shared_experts=1,
    params_dtype=torch.bfloat16,
    quant_config=config,
)
parameter = layer.w2_weight_scale_inv
scales = torch.full((256, 128 // 32), 0.25).to(torch.float8_e8m0fnu)
for name, expert in (("a routed expert", 0), ("the shared expert", 8)):
    parameter.weight_loader(parameter, scales, "w2_weight_scale_inv", "w2", expert)
    print(f"{name} was given scales of 0.25, and holds {parameter[expert].float().unique().tolist()}")
