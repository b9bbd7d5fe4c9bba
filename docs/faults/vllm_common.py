"""Builds one MoE layer of vLLM 0.36.0 as a model does, for the scripts beside this file."""

import os

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

DEVICE = torch.device(current_platform.device_type, 0)
EXPERTS = 4
FP8_TENSOR = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FP8_BLOCK = {**FP8_TENSOR, "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4"}
NVFP4_A16 = {"quant_method": "modelopt_fp4", "quant_algo": "W4A16_NVFP4", "group_size": 16}

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
with set_current_vllm_config(VllmConfig()):
    init_distributed_environment(1, 0, local_rank=0, backend="gloo")
    initialize_model_parallel(1, 1)
init_workspace_manager(DEVICE)


def compressed_tensors(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


FP8_CHANNEL = compressed_tensors(
    "float-quantized",
    {"type": "float", "num_bits": 8, "strategy": "channel"},
    {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
)
INT4 = compressed_tensors("pack-quantized", {"type": "int", "num_bits": 4, "group_size": 128})


def fp8_matrix(rows, cols, scale_name, scale_shape):
    codes = (64 * torch.randn(rows, cols)).to(torch.float8_e4m3fn)
    return {"weight": codes, scale_name: torch.full(scale_shape, 2.0**-10)}


def int4_matrix(name, rows, cols):
    codes = torch.randint(256, (rows, cols // 2), dtype=torch.uint8).view(torch.int32)
    return {"weight_packed": codes, "weight_scale": (0.03 * torch.rand(rows, cols // 128)).bfloat16()}


def mxfp4_matrix(name, rows, cols):
    codes = torch.randint(256, (rows, cols // 2), dtype=torch.uint8)
    return {"weight": codes, "weight_scale": torch.randint(119, 123, (rows, cols // 32), dtype=torch.uint8)}


def nvfp4_a16_matrix(name, rows, cols):
    codes = torch.randint(256, (rows, cols // 2), dtype=torch.uint8)
    scales = torch.full((rows, cols // 16), 64.0).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(2.0**-11)}


def checkpoint(matrix, hidden=256, intermediate=256):
    """`matrix(name, rows, cols)` gives the tensors of one projection."""
    shapes = {"gate_proj": (intermediate, hidden), "up_proj": (intermediate, hidden)}
    shapes["down_proj"] = (hidden, intermediate)
    return {
        f"{expert}.{name}.{part}": tensor
        for expert in range(EXPERTS)
        for name, shape in shapes.items()
        for part, tensor in matrix(name, *shape).items()
    }


def tokens_of(tokens, hidden):
    """x and the logits."""
    random = torch.Generator().manual_seed(1)
    return [torch.randn(tokens, width, generator=random) for width in (hidden, EXPERTS)]


def layer(backend, quantization, tensors, hidden=256, intermediate=256, dtype=torch.bfloat16, **options):
    """Returns a function that runs the layer on the same inputs each time."""
    config = VllmConfig()
    config.kernel_config.moe_backend = backend
    if quantization is not None:
        options["quant_config"] = get_quantization_config(quantization["quant_method"]).from_config(
            quantization
        )
    with set_current_vllm_config(config):
        with DEVICE:
            sizes = (EXPERTS, options.pop("top_k", 2), hidden, intermediate)
            moe = FusedMoEFactory(*sizes, params_dtype=dtype, prefix="mlp.experts", **options)
        list(moe.load_weights(tensors.items()))
        moe.routed_experts.quant_method.process_weights_after_loading(moe.routed_experts)

    def run(tokens=16, scale=1.0, logits=None):
        x, usual_logits = tokens_of(tokens, hidden)
        logits = usual_logits if logits is None else logits
        with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=tokens):
            return moe((x * scale).to(DEVICE, dtype), logits.to(DEVICE)).clone()

    return run


def difference(a, b):
    return f"{((a.float() - b.float()).norm() / b.float().norm()).item():.1%}"
