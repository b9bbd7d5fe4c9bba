"""SGLang 1.0.1: Marlin's NVFP4 in bf16 reads subnormal block scales as 0, and loses small sums.

It reads an e4m3 scale below 2^-6 as nearly 0. It also keeps each sum 2^119 times too small until it has been
rounded to bf16, so a sum below 2^-7, before the global scale, is subnormal and loses bits.

Each pair of layers below holds the same values, so their outputs should be equal.
"""

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

publish(
    ServerArgs(model_path="dummy", moe_runner_backend="marlin"), role="test", ranks=SpawnRanks(world_rank=0)
)
get_parallel().override_permanently(tp_group=None)
initialize_moe_config()
torch.set_default_device("cuda")

config = ModelOptFp4Config.from_config({"quant_algo": "NVFP4", "group_size": 16, "ignore": []})


def output(w2_block_scale, x_size):
    torch.manual_seed(0)
    layer = FusedMoE(8, 256, 128, layer_id=0, top_k=2, params_dtype=torch.bfloat16, quant_config=config)
    for name, block_scale in (("w13", 1.0), ("w2", w2_block_scale)):
        getattr(layer, f"{name}_weight").data.random_()
        getattr(layer, f"{name}_weight_scale").data.copy_(torch.tensor(block_scale))
        getattr(layer, f"{name}_weight_scale_2").data.fill_(2**-6 / block_scale)
    layer.quant_method.process_weights_after_loading(layer)
    weights, ids = torch.rand(16, 8).topk(2)
    x = (torch.randn(16, 256) * x_size).bfloat16()
    return layer(x, StandardTopKOutput(weights, ids.int(), weights)).float()


for name, block_scale, x_size in (
    ("the smallest normal block scale", 2**-6, 1),
    ("a subnormal block scale", 2**-7, 1),
    ("small activations", 2**-4, 2**-7),
):
    expected = output(256.0, x_size)
    print(f"{name}: off by {(output(block_scale, x_size) - expected).norm() / expected.norm():.1%}")
