"""Six correct layers, each with the arithmetic of one family of real kernels.

They are written from the docs and from those libraries' arithmetic, and share nothing with the reference.
They declare no profile and return only `out`, so a failure of one is a false alarm until shown otherwise:

    moecheck check --suite smoke --backend python:families.py:triton
"""

import math
from typing import ClassVar

import operands
import torch
from operands import Operand
from pipeline import WIDE_ACTIVATIONS, Pipeline

import moecheck

FP8 = ("fp8_tensor", "fp8_channel", "fp8_block")
MX = ("mxfp8", "mxfp4", "mxfp4_a8")
FOUR_BIT_WITH_FP8 = ("int4_a8", "int4_fp8_tensor", "mxfp4_fp8_block", "mxfp4_fp8_tensor")


def tiles(a, width):
    return [slice(start, start + width) for start in range(0, a.codes.shape[1], width)]


class Float64(Pipeline):
    """Everything in float64. Only the scheme's own activations and the result are rounded."""

    quantizers: ClassVar = {
        **dict.fromkeys(WIDE_ACTIVATIONS),
        **dict.fromkeys(FP8 + FOUR_BIT_WITH_FP8, operands.FP8_TOKEN),
        **dict.fromkeys(MX, operands.MX_FLOOR),
        **dict.fromkeys(("nvfp4", "nvfp4_token"), operands.NVFP4_EXACT),
        **dict.fromkeys(("int8", "int4_int8"), operands.INT8_TOKEN_RNE),
    }
    weight_places = ("output", "gemm1", "input", "act")
    real = torch.float64

    def narrow(self, values):
        # torch casts through float32, which would round twice. Rounding that step to odd makes it harmless.
        single = values.float()
        bits = single.view(torch.int32) - (single.abs() > values.abs()).int()
        return super().narrow((bits | (single.abs() != values.abs()).int()).view(torch.float32))

    def product(self, a, b):
        return a.values(torch.float64) @ b.values(torch.float64).T


class Eager(Pipeline):
    """transformers' loop over experts, with quantization emulated: every torch op rounds to 16 bits."""

    quantizers: ClassVar = {
        **dict.fromkeys(WIDE_ACTIVATIONS),
        **dict.fromkeys(MX, operands.MX_EVEN),
        "nvfp4": operands.NVFP4_REF,
    }
    weight_places = ("output", "input")

    def routes(self):
        ids, weights = super().routes()
        return ids, self.narrow(weights)

    def product(self, a, b):
        return self.narrow(self.narrow(a.values()) @ self.narrow(b.values()).T)

    def add_bias(self, values, bias):
        return self.narrow(values + bias)

    def epilogue(self, name, values, weights):
        return values if weights is None else self.narrow(values * self.narrow(weights))

    def function(self, g):
        if self.params["activation"] == "silu" and self.params["alpha"] != 1:  # gpt-oss spells it out
            return g * self.narrow(self.sigmoid(self.narrow(g * self.params["alpha"])))
        return super().function(g)

    def activate(self, z):
        f, u = self.factors(z)
        return self.narrow(f if u is None else self.narrow(f) * self.narrow(u))

    def total(self, results, experts):
        # One index_add_ into the 16-bit output for each expert, in ascending order.
        return self.add_narrowly(results, experts.argsort(dim=1, stable=True))


class Triton(Pipeline):
    """vLLM's and SGLang's fused_experts: a float32 accumulator over tiles, and 16-bit intermediates."""

    quantizers: ClassVar = {
        **dict.fromkeys(("bf16", "fp16", "int4_a16", "int8_a16", "int8_group_a16")),
        "int4_a8": operands.VLLM_NATIVE_TOKEN,
        "int4_int8": operands.INT8_VLLM_TRITON,
        "fp8_tensor": operands.VLLM_TENSOR,
        "fp8_channel": operands.VLLM_NATIVE_TOKEN,
        "fp8_block": operands.SGLANG_GROUP_TRITON,
        "int8": operands.INT8_VLLM_TRITON,
    }
    weight_places = ("output", "gemm1")

    def product(self, a, b):
        if b.group and self.params["scheme"].endswith("_a16") and not a.group:
            b = Operand(self.narrow(b.values()))
        total = 0
        for index, tile in enumerate(tiles(a, b.group or 64)):
            dot = a.codes[:, tile] @ b.codes[:, tile].T
            dot = dot * a.blocks[:, index, None] if a.group else dot
            total = total + (dot * b.blocks[:, index] if b.group else dot)
        return total * a.outer * b.outer.T

    def epilogue(self, name, values, weights):
        return self.narrow(super().epilogue(name, values, weights))

    def activate(self, z):
        f, u = self.factors(z)
        return self.narrow(f if u is None else self.narrow(f) * u)

    def total(self, results, experts):
        # moe_sum has 16-bit kernels for two to four slots, and leaves the rest to torch.
        if experts.shape[1] in (2, 3, 4):
            return self.add_narrowly(results, torch.arange(experts.shape[1]).expand_as(experts))
        return self.narrow(results.sum(1))


class DeepGemm(Pipeline):
    """DeepGEMM and TRT-LLM: power-of-two or static scales, h quantized from float32, and a finalize step."""

    quantizers: ClassVar = {
        **dict.fromkeys(("bf16", "mxfp4_a16")),
        **dict.fromkeys(MX, operands.MX_RCEIL),
        **dict.fromkeys(("fp8_tensor", "mxfp4_fp8_tensor"), operands.VLLM_TENSOR),
        **dict.fromkeys(("fp8_block", "mxfp4_fp8_block"), operands.DEEPGEMM_UE8M0),
        **dict.fromkeys(("nvfp4", "nvfp4_token"), operands.NVFP4_REF),
    }

    def refusal(self):
        if self.params["fnuz"]:
            return "no e4m3fnuz"
        if self.params["scheme"].endswith("fp8_tensor") and "x_scale" not in self.tensors:
            return "only static per-tensor scales"
        return super().refusal()

    def product(self, a, b):
        if (a.group, b.group) != (128, 128):  # the matrix unit applies the block scales
            return (a.block_scaled() @ b.block_scaled().T) * (a.outer * b.outer.T)
        return sum(
            (a.codes[:, tile] @ b.codes[:, tile].T) * (a.blocks[:, index, None] * b.blocks[:, index])
            for index, tile in enumerate(tiles(a, 128))
        )

    def sigmoid(self, values):
        return (1 + torch.exp2(values * -math.log2(math.e))).reciprocal()

    def epilogue(self, name, values, weights):
        return super().epilogue(name, self.narrow(values) if name == "w2" else values, weights)

    def total(self, results, experts):
        return sum(results.unbind(1))


class Marlin(Pipeline):
    """Marlin: weights dequantized to 16 bits, and a 16-bit product with the router weight.

    The sigmoid by tanh and the reversed sums are not Marlin's. They are legal, and no other family has them.
    """

    quantizers: ClassVar = dict.fromkeys(WIDE_ACTIVATIONS)
    activations = ("silu", "gelu", "relu2")
    weight_places = ("output", "gemm1")
    router = None

    def product(self, a, b):
        weights = self.narrow(b.values())
        return self.narrow(sum(a.codes[:, tile] @ weights[:, tile].T for tile in reversed(tiles(a, 64))))

    def add_bias(self, values, bias):
        return self.narrow(values + bias)

    def epilogue(self, name, values, weights):
        return values if weights is None else self.narrow(values * self.narrow(weights))

    def sigmoid(self, values):
        return 0.5 * torch.tanh(0.5 * values) + 0.5

    def total(self, results, experts):
        return sum(reversed(results.unbind(1)))


class Aiter(Pipeline):
    """AITER's two CK stages. The second adds into the 16-bit output atomically, in whatever order."""

    quantizers: ClassVar = {
        **dict.fromkeys(("bf16", "fp16")),
        **dict.fromkeys(FP8, operands.AITER_GROUP),
        **dict.fromkeys(MX, operands.MX_AITER_KERNEL),
        "int8": operands.INT8_VLLM_CUDA,
    }
    activations = ("silu", "gelu", "situ")
    weight_places = ("output", "gemm1")
    router = None
    arrivals = torch.Generator().manual_seed(0)

    def refusal(self):
        return "no unsummed output" if self.params["unsummed"] else super().refusal()

    def quantizer(self, name, scheme):
        return operands.MX_NEAREST if name == "act" and scheme in MX else super().quantizer(name, scheme)

    def quantize(self, name, values, scheme, static):
        # Only MX is quantized in the first stage's epilogue; the others go through a 16-bit buffer.
        return super().quantize(name, values if scheme in MX else self.narrow(values), scheme, static)

    def product(self, a, b):
        left, right = a.block_scaled(), b.block_scaled()
        return sum(left[:, tile] @ right[:, tile].T for tile in tiles(a, 256)) * b.outer.T * a.outer

    def total(self, results, experts):
        order = torch.rand(experts.shape, generator=self.arrivals).argsort(dim=1)
        return self.add_narrowly(self.narrow(results), order)


@moecheck.backend(
    stages=[], deterministic=True, features=["weight_on_act", "routed_scale", "any_scheme", "group_size"]
)
def float64(tensors, params):
    return Float64(tensors, params).run()


@moecheck.backend(stages=[], deterministic=True, features=["any_scheme"])
def eager(tensors, params):
    return Eager(tensors, params).run()


@moecheck.backend(stages=[], deterministic=True, features=["routed_scale", "any_scheme", "group_size"])
def triton(tensors, params):
    return Triton(tensors, params).run()


@moecheck.backend(stages=[], deterministic=True, features=["any_scheme"])
def deepgemm(tensors, params):
    return DeepGemm(tensors, params).run()


@moecheck.backend(stages=[], deterministic=True, features=["any_scheme"])
def marlin(tensors, params):
    return Marlin(tensors, params).run()


@moecheck.backend(stages=[], deterministic=False)
def aiter(tensors, params):
    return Aiter(tensors, params).run()
