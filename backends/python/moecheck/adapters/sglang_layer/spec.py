"""What a case asks of SGLang's layer, as a value that can key a cache."""

from dataclasses import dataclass
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck._formats import Formats, formats_of
from moecheck.adapters._options import GPT_OSS, ROUTING, SWIGLU, activation_of, require_layer
from moecheck.adapters._routes import FLOATS, router_of
from moecheck.adapters._weights import FP8_SCHEMES

OPT_IN_SCHEMES = ("nvfp4_a16", "int8_a16", "int8_group_a16", "int4_a8", "int4_fp8_tensor", "mxfp4_fp8_block")
SCHEMES = (
    *("bf16", "fp16", *FP8_SCHEMES, "mxfp8", "int8"),
    *("int4_a16", "mxfp4", "mxfp4_a8", "mxfp4_a16", "nvfp4"),
    *OPT_IN_SCHEMES,
)
_ACTIVATIONS = (
    *(*SWIGLU, "silu_step", "situ", "gelu", "gelu_tanh"),
    *("ungated silu", "ungated gelu", "ungated relu2"),
)
_OPTIONS = (
    *(*ROUTING, "dtype=fp16", "fnuz", "scales=static", "split_scales", "zero_points"),
    *("expert_bias", "weight_on=gemm1", "ep", "shared=fused", "unsummed"),
)


@dataclass(frozen=True)
class Spec:
    scheme: str
    dtype: torch.dtype
    group_size: int
    static_scales: bool
    zero_points: bool
    biases: bool

    experts: int
    held: int  # routed experts on this rank
    zero_experts: int
    shared: int  # fused shared experts: 0 or 1
    top_k: int
    hidden: int
    intermediate: int
    ep_size: int
    ep_rank: int

    activation: str  # in the words of activation_of()
    alpha: float
    beta: float
    limit: float | None
    weight_on_input: bool
    unsummed: bool
    grouped_routing: bool

    @property
    def formats(self) -> Formats:
        return formats_of(self.scheme)

    @property
    def has_fp4_experts_of_fp8(self) -> bool:
        """Whether the layer is like DeepSeek-V4's: MXFP4 weights, FP8 activations, and no biases."""
        return self.scheme in ("mxfp4_a8", "mxfp4_fp8_block") and not self.biases

    @property
    def gated(self) -> bool:
        return not self.activation.startswith("ungated")

    @property
    def is_gpt_oss(self) -> bool:
        return self.activation == GPT_OSS

    @property
    def slots(self) -> int:
        """SGLang's ranks hold equally many experts. Slots beyond the case's are its redundant experts."""
        return self.held * self.ep_size


def spec_of(tensors: Tensors, params: Params) -> Spec:
    """Refuses what FusedMoE and TopK have no argument for."""
    require_layer("FusedMoE", tensors, params, schemes=SCHEMES, activations=_ACTIVATIONS, options=_OPTIONS)
    return Spec(
        scheme=params["scheme"],
        dtype=FLOATS[params["dtype"]],
        group_size=params.get("group_size", 128),
        static_scales="x_scale" in tensors,
        zero_points="w2_zero" in tensors,
        biases="b2" in tensors,
        experts=params["experts"],
        held=len(tensors["w2"]),
        zero_experts=params.get("zero_experts", 0),
        shared=int(bool(params.get("shared_fused"))),
        top_k=params["top_k"],
        hidden=params["hidden"],
        intermediate=params["intermediate"],
        ep_size=params.get("ep_size", 1),
        ep_rank=params.get("ep_rank", 0),
        activation=activation_of(params),
        alpha=params["alpha"],
        beta=params["beta"],
        limit=params.get("limit"),
        weight_on_input=params["weight_on"] == "gemm1",
        unsummed=params["unsummed"],
        grouped_routing="routing" in params and router_of(tensors, params).groups > 1,
    )


def layer_arguments(spec: Spec) -> dict[str, Any]:
    """Returns FusedMoE's arguments. One rank of tensor parallelism is a narrower layer."""
    return {
        "num_experts": spec.slots + spec.shared,
        "num_fused_shared_experts": spec.shared,
        "top_k": spec.top_k + spec.shared,
        "hidden_size": spec.hidden,
        "intermediate_size": spec.intermediate,
        "params_dtype": spec.dtype,
        "with_bias": spec.biases,
        "apply_router_weight_on_input": spec.weight_on_input,
        "no_combine": spec.unsummed,
        "inplace": False,
        "is_gated": spec.gated,
        **_activation_arguments(spec),
    }


def _activation_arguments(spec: Spec) -> dict[str, Any]:
    name = spec.activation.removeprefix("ungated ")
    if name == "situ":
        return {"activation": name, "gemm1_alpha": spec.alpha, "gemm1_clamp_limit": spec.beta}
    if name == "silu_step":
        return {"activation": "silu", "gemm1_clamp_limit": spec.limit}
    if name == "silu+limit":
        return {"activation": "silu", "swiglu_limit": spec.limit}
    if name.startswith("silu+"):
        constants = {"gemm1_alpha": spec.alpha, "gemm1_beta": spec.beta, "gemm1_clamp_limit": spec.limit}
        return {"activation": "silu", **constants}
    return {"activation": name}
