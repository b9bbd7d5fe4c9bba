"""SGLang 1.0.1: several MoE runners accept an option of FusedMoE and compute as if it were not set.

marlin ignores gemm1_clamp_limit without gemm1_alpha, and in compressed-tensors INT4 and INT8 also gemm1_alpha
and no_combine. deep_gemm ignores biases and apply_router_weight_on_input, and in bf16 both clamps. cutlass
ignores those two options, no_combine, and every activation but SiLU and swiglu_limit. W4AFP8 ignores both
clamps, gemm1_alpha, is_gated, apply_router_weight_on_input and no_combine.

For each runner, this prints the options that leave the output bit for bit as it is without them.
Set SGLANG_JIT_DEEPGEMM_PRECOMPILE=0, or DeepGEMM first compiles for every batch size.
"""

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.w4afp8 import W4AFp8Config
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

OPTIONS = {
    "gelu": {"activation": "gelu"},
    "is_gated": {"is_gated": False},
    "situ": {"activation": "situ", "gemm1_alpha": 4.0, "gemm1_clamp_limit": 25.0},
    "swiglu_limit": {"swiglu_limit": 10.0},
    "gemm1_clamp_limit": {"gemm1_clamp_limit": 7.0},
    "gemm1_alpha": {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0},
    "with_bias": {"with_bias": True},
    "apply_router_weight_on_input": {"apply_router_weight_on_input": True},
    "routed_scaling_factor": {"routed_scaling_factor": 2.5},
    "no_combine": {"no_combine": True},
}
FP8 = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
GROUPS = {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}}
INT4 = CompressedTensorsConfig.from_config({"format": "pack-quantized", "config_groups": GROUPS})
INPUTS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "token", "dynamic": True}
A8_GROUPS = {"group_0": {**GROUPS["group_0"], "input_activations": INPUTS}}
INT4_FP8 = CompressedTensorsConfig.from_config({"format": "pack-quantized", "config_groups": A8_GROUPS})


def output(quant_config, **options):
    options |= {"quant_config": quant_config, "params_dtype": torch.bfloat16, "prefix": "experts"}
    layer = FusedMoE(8, 256, 128, layer_id=0, top_k=2, inplace=False, gate_up_interleaved=False, **options)
    assert not layer.with_bias or hasattr(layer, "w2_weight_bias")  # else no checkpoint with biases loads
    for name, parameter in layer.named_parameters():
        torch.manual_seed(len(name))
        if name.endswith("_packed") or parameter.dtype == torch.int8:
            parameter.random_()
        elif "weight_scale" in name:
            parameter.fill_(0.25)
        elif name.endswith(("_weight", "_bias")):
            parameter.copy_(torch.randn(parameter.shape))
    layer.quant_method.process_weights_after_loading(layer)
    torch.manual_seed(0)
    weights, ids = torch.rand(16, 8).topk(2)
    if layer.should_fuse_routed_scaling_factor_in_topk:
        weights *= options.get("routed_scaling_factor", 1)
    return layer(torch.randn(16, 256).bfloat16(), StandardTopKOutput(weights, ids.int(), weights))


torch.set_default_device("cuda")
for runner, scheme, config in [
    ("triton", "fp8", FP8),
    ("auto", "w4afp8", W4AFp8Config()),
    ("auto", "compressed-tensors w4afp8", INT4_FP8),
    ("cutlass", "fp8", FP8),
    ("deep_gemm", "fp8", FP8),
    ("deep_gemm", "bf16", None),
    ("marlin", "int4", INT4),
]:
    arguments = ServerArgs(model_path="dummy", moe_runner_backend=runner)
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=0))
    get_parallel().override_permanently(tp_group=None)
    initialize_moe_config()
    plain, ignored = output(config), []
    for name, options in OPTIONS.items():
        try:
            ignored += [name] * torch.equal(output(config, **options), plain)
        except (AssertionError, ValueError, RuntimeError):
            continue  # to refuse it is right
    print(f"{runner} in {scheme} ignores: {', '.join(ignored) or 'nothing'}")
