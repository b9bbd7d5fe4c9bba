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


def _torch_experts(hidden_states, w1, w2, topk_output, moe_runner_config, b1, b2, **_):
    """In place of Triton's kernels, for 16-bit weights and plain SiLU."""
    out = torch.zeros(hidden_states.shape)
    for token, slot in (topk_output.topk_ids >= 0).nonzero().tolist():
        expert = topk_output.topk_ids[token, slot]
        z = w1[expert].float() @ hidden_states[token].float() + (0 if b1 is None else b1[expert])
        gate, up = z.chunk(2)
        h = (torch.nn.functional.silu(gate) * up).to(hidden_states.dtype).float()
        y = w2[expert].float() @ h + (0 if b2 is None else b2[expert])
        out[token] += y * topk_output.topk_weights[token, slot]
    return (out * moe_runner_config.routed_scaling_factor).to(hidden_states.dtype)


def _without_kernels():
    from sglang.srt.layers.moe import topk
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.layers.moe.token_dispatcher import standard
    from sglang.srt.layers.quantization import mxfp4

    server._device = lambda: torch.device("cpu")
    standard.get_device = lambda: "cpu"
    fused_moe.fused_experts = _torch_experts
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
