"""SGLang 1.0.1: Mxfp4MarlinMoEMethod reorders W13 if gemm1_alpha is set, even with gate_up_interleaved=False.

SiTU sets gemm1_alpha too. The activation should have no effect on the loaded weights.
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


def loaded_scales(**options):
    options |= {"params_dtype": torch.bfloat16, "quant_config": config, "gate_up_interleaved": False}
    layer = FusedMoE(8, 256, 128, layer_id=0, top_k=2, **options)
    layer.w13_weight_scale_inv.view(torch.uint8)[:, 128:] = 120  # the rows of up
    layer.quant_method.process_weights_after_loading(layer)
    return layer.w13_weight_scale.view(torch.uint8)


moved = loaded_scales() != loaded_scales(activation="situ", gemm1_alpha=4.0, gemm1_clamp_limit=25.0)
print(f"with SiTU, {moved.float().mean():.0%} of W13's scales differ")
