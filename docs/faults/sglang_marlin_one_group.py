"""SGLang 1.0.1: compressed-tensors on Marlin permutes W13's group scales wrongly if hidden_size is one group.

The loader passes a dimension of the repacked weights as size_k.
"""

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.marlin_utils import marlin_permute_scales
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

publish(
    ServerArgs(model_path="dummy", moe_runner_backend="marlin"), role="test", ranks=SpawnRanks(world_rank=0)
)
get_parallel().override_permanently(tp_group=None)
initialize_moe_config()
torch.set_default_device("cuda")

for bits, hidden in ((4, 256), (4, 128), (8, 256), (8, 128)):
    weights = {"num_bits": bits, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = CompressedTensorsConfig.from_config({"format": "pack-quantized", "config_groups": groups})
    options = {"params_dtype": torch.bfloat16, "quant_config": config, "prefix": "experts"}
    layer = FusedMoE(8, hidden, 128, layer_id=0, top_k=2, **options)
    layer.w13_weight_scale.copy_(torch.rand(layer.w13_weight_scale.shape))
    expected = marlin_permute_scales(layer.w13_weight_scale[0].clone(), hidden, 2 * 128, 128)
    layer.quant_method.process_weights_after_loading(layer)
    in_order = torch.equal(layer.w13_weight_scale[0], expected)
    print(f"INT{bits}, hidden_size {hidden}: the scales are in Marlin's order: {in_order}")
