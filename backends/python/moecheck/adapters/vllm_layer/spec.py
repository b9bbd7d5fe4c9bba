"""A case as what a model's config would say of its layer. Cases with equal specs get the same kernel."""

from dataclasses import dataclass
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck._formats import Formats, formats_of
from moecheck.adapters._options import GPT_OSS, ROUTING, activation_of, require, require_layer
from moecheck.adapters._routes import FLOATS, router_of
from moecheck.adapters._weights import FP8_SCHEMES, require_native_fp8

SIXTEEN_BIT = ("bf16", "fp16")
# Those that a backend must name as features.
OPT_IN_SCHEMES = (
    *(f"{weights}_a16" for weights in (*FP8_SCHEMES, "nvfp4", "int8", "int8_group")),
    *("int4_a8", "int4_int8", "mxfp4_fp8_block", "nvfp4_token"),
)
_SCHEMES = (
    *OPT_IN_SCHEMES,
    *SIXTEEN_BIT,
    *FP8_SCHEMES,
    "int8",
    "int4_a16",
    "mxfp8",
    "mxfp4",
    "mxfp4_a8",
    "mxfp4_a16",
    "nvfp4",
)
_ACTIVATIONS = {
    "silu": "silu",
    "silu+limit": "silu",
    **dict.fromkeys(("silu+alpha+limit", "silu+beta+limit", GPT_OSS), "swigluoai_uninterleave"),
    "silu_step": "swiglustep",
    **{name: name for name in ("gelu", "gelu_tanh", "relu2", "situ")},
    **{f"ungated {name}": f"{name}_no_mul" for name in ("silu", "gelu", "gelu_tanh", "relu2")},
}
_OPTIONS = (
    *ROUTING,
    *("vocabulary", "dtype=fp16", "fnuz", "scales=static", "split_scales", "zero_points", "expert_bias"),
    *("weight_on=input", "ep", "shared=fused", "shared=separate"),
)

Arguments = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Routing:
    arguments: Arguments  # of FusedMoEFactory
    has_bias: bool
    is_hashed: bool


@dataclass(frozen=True)
class Spec:
    scheme: str
    dtype: torch.dtype
    experts: int
    zero_experts: int
    top_k: int
    hidden: int
    intermediate: int  # of this rank
    group_size: int | None
    static_scales: bool
    zero_points: bool
    expert_bias: bool
    activation: Arguments  # of FusedMoEFactory
    weight_on_input: bool
    routed_scale: float
    routing: Routing | None  # None if the routes are given
    ranks: int
    rank: int
    expert_parallel: bool
    capacity: int | None

    @property
    def formats(self) -> Formats:
        return formats_of(self.scheme)

    @property
    def is_gpt_oss(self) -> bool:
        """gpt-oss's checkpoint has a config class, a loader and an order of rows of its own."""
        return ("activation", "swigluoai") in self.activation

    @property
    def is_gated(self) -> bool:
        return not dict(self.activation)["activation"].endswith("_no_mul")

    @property
    def tensor_ranks(self) -> int:
        return 1 if self.expert_parallel else self.ranks


def spec_of(tensors: Tensors, params: Params) -> Spec:
    """Takes the weights alone too. Refuses what FusedMoEFactory has no arguments for."""
    require_layer(
        "vLLM's layer", tensors, params, schemes=_SCHEMES, activations=_ACTIVATIONS, options=_OPTIONS
    )
    require_native_fp8(params)
    on_input, expert_parallel = params["weight_on"] == "input", params.get("ep_size", 1) > 1
    require(not on_input or params["top_k"] == 1, "vLLM weights the input only with top_k=1")
    _require_shared_expert(tensors, params)
    if "zero_experts" in params:
        _require_zero_experts(tensors, params)
    fused = bool(params.get("shared_fused"))
    # vLLM splits a layer by experts or by columns, not both. Under both, the layer is just narrower.
    kind = "ep" if expert_parallel else "tp"
    return Spec(
        scheme=params["scheme"],
        dtype=FLOATS[params["dtype"]],
        experts=params["experts"] + fused,
        zero_experts=params.get("zero_experts", 0),
        top_k=params["top_k"] + fused,
        hidden=params["hidden"],
        intermediate=params["intermediate"],
        group_size=params.get("group_size"),
        static_scales="x_scale" in tensors,
        zero_points="w2_zero" in tensors,
        expert_bias="b2" in tensors,
        activation=tuple(_activation(params).items()),
        weight_on_input=on_input,
        routed_scale=params.get("routed_scale", 1.0),
        routing=_routing(tensors, params) if "routing" in params else None,
        ranks=params.get(f"{kind}_size", 1),
        rank=params.get(f"{kind}_rank", 0),
        expert_parallel=expert_parallel,
        capacity=params.get("capacity"),
    )


def _require_shared_expert(tensors: Tensors, params: Params) -> None:
    if params.get("shared_fused"):
        plain = "routing" not in params and params.get("ep_size", 1) == 1 and "routed_scale" not in params
        plain = plain and params["weight_on"] == "output"
        require(
            plain, "a fused shared expert is passed on as one more expert, so only with plain given routes"
        )
    elif "shared_w2" in tensors:
        is_wide = params["shared_scheme"] in SIXTEEN_BIT
        require(is_wide, "a quantized shared expert is the model's own linear layers; use shared=none")
        require(activation_of(params) == "silu", "a shared expert is run only with SiLU; use shared=none")


def _require_zero_experts(tensors: Tensors, params: Params) -> None:
    is_whole = params.get("ep_size", 1) == params.get("tp_size", 1) == 1
    require(is_whole, "vLLM adds zero experts after the sum over ranks, so no rank's part has them")
    if "routing" in params:
        is_plain = router_of(tensors, params).groups == 1 and "tid2eid" not in tensors
        require(is_plain, "its router for zero experts has neither groups nor a hash table")
        require(params["routing"]["weight_dtype"] == "f32", "its router for zero experts gives float32")


def _activation(params: Params) -> dict[str, Any]:
    name = _ACTIVATIONS[activation_of(params)]
    alpha, beta, limit = params["alpha"], params["beta"], params.get("limit")
    if name == "situ":
        return {"activation": name, "activation_situ_beta": alpha, "activation_situ_linear_beta": beta}
    if name != "swigluoai_uninterleave":
        return {"activation": name, "swiglu_limit": limit}
    if params["scheme"] == "mxfp4_a16" and (round(alpha, 6), beta, limit) == (1.702, 1, 7):
        return {"activation": "swigluoai"}
    return {"activation": name, "swiglu_alpha": alpha, "swiglu_beta": beta, "swiglu_limit": limit}


def _routing(tensors: Tensors, params: Params) -> Routing:
    router, is_hashed = router_of(tensors, params), "tid2eid" in tensors
    is_softplus = router.score == "sqrt_softplus"
    require(not is_softplus or router.groups == 1, "grouped_topk has no sqrt_softplus")
    require(not is_hashed or is_softplus, "vLLM reads a hash table only with sqrt_softplus")
    require(router.scale == 1 or "routed_scale" not in params, "it scales the weights or the sum, not both")
    arguments = {
        "scoring_func": router.score.replace("_", ""),
        "renormalize": router.renormalize,
        "router_logits_dtype": FLOATS[params["routing"]["logits_dtype"]],
    }
    if router.scale != 1:
        arguments["routed_scaling_factor"] = router.scale
    # Models with a scale ask for groups, even for one: the plain router has no scale.
    if router.groups > 1 or (router.scale != 1 and not is_softplus):
        groups = {"num_expert_group": router.groups, "topk_group": router.kept_groups}
        arguments |= {"use_grouped_topk": True, **groups}
    # Only the routers with a bias have sqrt_softplus or zero experts, so they get one of zeros.
    has_bias = router.bias is not None or (is_softplus and not is_hashed) or "zero_experts" in params
    return Routing(tuple(arguments.items()), has_bias, is_hashed)
