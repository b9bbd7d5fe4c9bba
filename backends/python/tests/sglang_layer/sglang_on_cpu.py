"""The real SGLang on a pretended GPU. Its settings, layer, loader and dispatcher run; torch does its GEMMs.

As a script, `sglang_on_cpu.py` prints what each tactic of some layers comes to.
"""

import dataclasses
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._dynamo  # while it still sees no GPU
import triton
from triton.backends.compiler import GPUTarget

from moecheck._declaration import declaration_of
from moecheck.adapters import sglang_layer
from moecheck.adapters.sglang_layer import server

NAME = os.environ.get("PRETENDED_GPU", "NVIDIA H100 80GB HBM3")
MAJOR = 10 if "B200" in NAME else 9


def _pretend():
    properties = SimpleNamespace(name=NAME, major=MAJOR, minor=0, total_memory=80 << 30, gcnArchName="")
    properties.multi_processor_count, properties.shared_memory_per_block_optin = 132, 232448
    properties.is_integrated = False
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (MAJOR, 0),
        "get_device_properties": properties,
        "get_device_name": NAME,
        "is_current_stream_capturing": False,
        "mem_get_info": (80 << 30, 80 << 30),
        "empty_cache": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    target = GPUTarget("cuda", 10 * MAJOR, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_benchmarker=lambda: None)
    triton.runtime.driver.set_active(driver)


def _plain_experts(x, w1, w2, weights, ids, b1, b2, narrow):
    """With plain SiLU. `narrow` rounds or quantizes the second GEMM's input."""
    out = torch.zeros(x.shape)
    for token, slot in ((ids >= 0) & (ids < len(w1))).nonzero().tolist():
        expert = ids[token, slot]
        gate, up = (w1[expert].float() @ x[token].float() + (0 if b1 is None else b1[expert])).chunk(2)
        h = narrow(torch.nn.functional.silu(gate) * up).float()
        out[token] += (w2[expert].float() @ h + (0 if b2 is None else b2[expert])) * weights[token, slot]
    return out


def _by_group(values, scales):
    return values.float() * scales.float().repeat_interleave(values.shape[-1] // scales.shape[-1], -1)


def _triton_experts(hidden_states, w1, w2, topk_output, moe_runner_config, b1, b2, **more):
    """In place of Triton's kernels, for 16-bit activations."""
    if more["use_int8_w8a16"]:
        w1, w2 = _by_group(w1.int() - 128, more["w1_scale"]), _by_group(w2.int() - 128, more["w2_scale"])
    dtype, (weights, ids, _) = hidden_states.dtype, topk_output
    out = _plain_experts(hidden_states, w1, w2, weights, ids, b1, b2, lambda h: h.to(dtype))
    return (out * (moe_runner_config.routed_scaling_factor or 1)).to(dtype)


def _w4afp8_experts(x, w1, w2, scales1, scales2, weights, ids, *more, routed_scaling_factor):
    """In place of CUTLASS's, for static scales and rows whose groups are not interleaved by four."""

    def values(codes, scales):
        return _by_group(torch.stack((codes << 4 >> 4, codes >> 4), dim=-1).flatten(-2), scales.mT)

    def quantized(tensor, scale):
        return (tensor.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    x_scale, act_scale = more[-2:]
    operands = (quantized(x, x_scale), values(w1, scales1), values(w2, scales2))
    out = _plain_experts(*operands, weights, ids, None, None, lambda h: quantized(h, act_scale))
    return (out * routed_scaling_factor).to(x.dtype)


class _IdentityKernel:
    """In place of the Triton kernel of zero experts, for whole blocks of columns."""

    def __getitem__(self, grid):
        return lambda _, x, weights, tokens, out, *__, **___: out.copy_(x * weights.sum(-1, keepdim=True))


def _without_kernels():
    from sglang.kernels.ops.moe import ep_moe_kernels
    from sglang.srt.layers.moe import cutlass_w4a8_moe, topk
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.layers.moe.token_dispatcher import standard
    from sglang.srt.layers.quantization import mxfp4

    server._device = lambda: torch.device("cpu")
    standard.get_device = lambda: "cpu"
    fused_moe.fused_experts = _triton_experts
    cutlass_w4a8_moe.cutlass_w4a8_moe = _w4afp8_experts
    ep_moe_kernels.compute_identity_kernel = _IdentityKernel()
    mxfp4._dequant_mxfp4_to_bf16 = mxfp4._dequant_mxfp4_to_bf16_torch
    topk.biased_grouped_topk = lambda **arguments: topk.biased_grouped_topk_impl(**arguments)


os.environ["TORCHDYNAMO_DISABLE"] = "1"
_pretend()
_without_kernels()
_DECLARED = declaration_of(sglang_layer.moe)
moe = dataclasses.replace(_DECLARED, device="cpu")(sglang_layer.moe)


def _choices():
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from layer_cases import GPT_OSS, layer

    def outcome(case, tactic):
        try:
            return _DECLARED.accept(case[0], {**case[1], "tactic": tactic}).runner
        except NotImplementedError as refusal:
            return f"refused: {refusal}"

    cases = {"bf16": layer("bf16"), "fp8_block": layer("fp8_block"), "nvfp4": layer("nvfp4")}
    cases |= {"gpt-oss": layer("mxfp4_a16", bias=True, **GPT_OSS), "mxfp4_a16": layer("mxfp4_a16")}
    cases |= {scheme: layer(scheme, group_size=128) for scheme in ("int8_group_a16", "int4_a8")}
    cases |= {scheme: layer(scheme) for scheme in ("nvfp4_a16", "int8_a16")}
    cases |= {"w4afp8": layer("int4_fp8_tensor", static=True, group_size=128)}
    tactics = ("auto", "triton", "marlin", "cutlass", "no_such_runner")
    return {
        "runners": {
            name: {tactic: outcome(case, tactic) for tactic in tactics} for name, case in cases.items()
        },
        "offered": _DECLARED.tactics(*cases["fp8_block"]),
        "profile": _DECLARED.profile(cases["nvfp4"][0], {**cases["nvfp4"][1], "tactic": "marlin"}),
        "tables": sorted({row.table for row in _DECLARED.tuning_tables()}),
    }


if __name__ == "__main__":
    print(json.dumps(_choices()))
