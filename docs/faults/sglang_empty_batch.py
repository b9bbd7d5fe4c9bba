"""SGLang 1.0.1: an FP8 FusedMoE on the Triton runner raises an error on a batch of no tokens.

The per-tensor quantizer launches an empty grid, and the per-token one refuses. Block FP8 uses the second
where a row is one block of 128.
"""

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

publish(ServerArgs(model_path="dummy"), role="test", ranks=SpawnRanks(world_rank=0))
get_parallel().override_permanently(tp_group=None)
initialize_moe_config()
torch.set_default_device("cuda")
torch.manual_seed(0)

for name, config in {
    "bf16": None,
    "FP8 in blocks": Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128]),
    "FP8 per tensor": Fp8Config(is_checkpoint_fp8_serialized=True),
}.items():
    layer = FusedMoE(8, 256, 128, layer_id=0, top_k=2, params_dtype=torch.bfloat16, quant_config=config)
    layer.quant_method.process_weights_after_loading(layer)
    weights = torch.empty(0, 2)
    try:
        out = layer(torch.empty(0, 256).bfloat16(), StandardTopKOutput(weights, weights.int(), weights))
        print(f"{name}: {list(out.shape)}")
    except RuntimeError as error:
        print(f"{name}: {error}")
