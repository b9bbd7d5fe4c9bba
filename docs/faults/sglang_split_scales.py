"""SGLang 1.0.1: what two loaders do to a checkpoint whose gate and up have different per-tensor scales.

Marlin's NVFP4 loader logs a warning, and uses the gate's global scale for up too. The FP8 loader quantizes
both again under the larger scale. That is by design, but it moves the other half's weights.
"""

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

publish(ServerArgs(model_path="dummy"), role="test", ranks=SpawnRanks(world_rank=0))
get_parallel().override_permanently(tp_group=None)
initialize_moe_config()
torch.set_default_device("cuda")
torch.manual_seed(0)


def new_layer(config):
    return FusedMoE(8, 256, 128, layer_id=0, top_k=2, params_dtype=torch.bfloat16, quant_config=config)


layer = new_layer(Fp8Config(is_checkpoint_fp8_serialized=True))
layer.w13_weight.copy_(torch.randn(8, 256, 256) * 64)
layer.w13_weight_scale.copy_(torch.tensor([0.003, 0.002]))
before = layer.w13_weight[:, 128:].float() * 0.002
layer.quant_method.process_weights_after_loading(layer)
after = layer.w13_weight[:, 128:].float() * layer.w13_weight_scale[:, None, None]
print(f"FP8: loading moves the weights of up by {(after - before).norm() / before.norm():.1%}")

for up_scale in (0.01, 0.02):
    torch.manual_seed(0)
    layer = new_layer(ModelOptFp4Config.from_config({"quant_algo": "NVFP4", "group_size": 16, "ignore": []}))
    for name in ("w13", "w2"):
        getattr(layer, f"{name}_weight").data.random_()
        getattr(layer, f"{name}_weight_scale").data.copy_(torch.ones(()))
    layer.w13_weight_scale_2.data.copy_(torch.tensor([0.01, up_scale]))
    layer.w2_weight_scale_2.data.fill_(0.01)
    layer.quant_method.process_weights_after_loading(layer)
    weights, ids = torch.rand(16, 8).topk(2)
    out = layer(torch.randn(16, 256).bfloat16(), StandardTopKOutput(weights, ids.int(), weights))
    norm = out.float().norm()
    print(f"NVFP4 on {layer.runner_backend.value}: with up's scale {up_scale}, the norm is {norm:.3g}")
