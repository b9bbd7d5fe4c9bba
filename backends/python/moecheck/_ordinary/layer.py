"""From the arguments of `fused_experts` to a layer's tensors and parameters."""

import difflib
from collections.abc import Mapping
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck._dtypes import as_codes
from moecheck._entry import as_tensor
from moecheck._formats import formats_of
from moecheck._ordinary.activations import take_activation
from moecheck._ordinary.schemes import FLAGS, canonical_scales, take_scheme

# moecheck's name for each tensor, and the frameworks'.
KEYWORDS = {
    "w13_scale": ("w1_scale",),
    "w2_scale": (),
    "w13_scale2": ("w1_scale2",),
    "w2_scale2": (),
    "w13_zero": ("w1_zp",),
    "w2_zero": ("w2_zp",),
    "b13": ("w1_bias", "b1"),
    "b2": ("w2_bias",),
    "x_scale": ("a1_scale",),
    "act_scale": ("a2_scale",),
    "expert_map": (),
}
_BY_GEMM1_ROW = ("w13", "w13_scale", "w13_zero", "b13")
_OF_QUANT_CONFIG = (
    *("w1_scale", "w2_scale", "w1_zp", "w2_zp", "w1_bias", "w2_bias", "a1_scale", "a2_scale"),
    *("block_shape", "per_act_token_quant", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", *FLAGS),
)
_OF_RUNNER_CONFIG = (
    *(
        "activation",
        "is_gated",
        "apply_router_weight_on_input",
        "no_combine",
        "no_combine_keep_router_weight",
    ),
    *(
        "routed_scaling_factor",
        "gemm1_alpha",
        "gemm1_beta",
        "gemm1_clamp_limit",
        "swiglu_limit",
        "gate_up_interleaved",
    ),
)
_WITHOUT_EFFECT = ("inplace", "filter_expert", "allow_deep_gemm", "allow_cutlass_block_scaled_grouped_gemm")


def layer_of(arguments: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[Tensors, Params]:
    """`arguments` has x, w13, w2, topk_weights and topk_ids. Raises TypeError on an unknown option."""
    options = _flattened(given)
    tensors = {name: as_tensor(value) for name, value in arguments.items()}
    for name, aliases in KEYWORDS.items():
        for key in options.keys() & {name, *aliases}:
            value = options.pop(key)
            tensors[name] = torch.tensor(value) if isinstance(value, float) else as_tensor(value)
    if tensors["w13"].dim() != 3 or tensors["w2"].dim() != 3:
        raise ValueError("w1 and w2 must be [experts, rows, columns]")
    params = take_scheme(tensors, options)
    canonical_scales(tensors, params["scheme"])
    activation, interleaved = take_activation(options)
    if interleaved:
        _split_gate_and_up(tensors, params["scheme"])
    for name in tensors.keys() & {"topk_weights", "b13", "b2"}:
        tensors[name] = tensors[name].float()
    tensors["topk_ids"] = tensors["topk_ids"].long()
    params |= activation | _take_experts(tensors, options) | _take_weighting(tensors, options)
    for key in options:
        known = [*KEYWORDS, *_OF_QUANT_CONFIG, *_OF_RUNNER_CONFIG, "global_num_experts", "scheme", "profile"]
        hints = [f"; did you mean '{near}'?" for near in difflib.get_close_matches(key, known, 1)]
        raise TypeError(f"unknown option '{key}'{''.join(hints)}")
    return tensors, params


def _flattened(given: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the fields of vLLM's and SGLang's configuration objects, and drops options that are None."""
    options = dict(given)
    for key, fields in (("quant_config", _OF_QUANT_CONFIG), ("moe_runner_config", _OF_RUNNER_CONFIG)):
        if (config := options.pop(key, None)) is not None:
            options = {**{name: getattr(config, name, None) for name in fields}, **options}
            options["from_quant_config"] = key == "quant_config"
    return {key: value for key, value in options.items() if value is not None and key not in _WITHOUT_EFFECT}


def _split_gate_and_up(tensors: Tensors, scheme: str) -> None:
    if formats_of(scheme).weights == "fp8_block":
        raise ValueError("interleaved gate and up rows would split the blocks of fp8_block")
    rows = tensors["w13"].shape[1]
    for name in tensors.keys() & set(_BY_GEMM1_ROW):
        tensor = as_codes(tensors[name])
        if tensor.dim() > 1 and tensor.shape[1] == rows:
            tensors[name] = torch.cat((tensor[:, 0::2], tensor[:, 1::2]), dim=1)


def _take_experts(tensors: Tensors, options: dict[str, Any]) -> Params:
    if "expert_map" in tensors:
        tensors["expert_map"] = tensors["expert_map"].int()
    experts = len(tensors["expert_map" if "expert_map" in tensors else "w13"])
    if (told := options.pop("global_num_experts", -1)) not in (-1, experts):
        raise ValueError(f"global_num_experts is {told}, but the weights and expert_map make {experts}")
    return {"experts": experts}


def _take_weighting(tensors: Tensors, options: dict[str, Any]) -> Params:
    early = options.pop("apply_router_weight_on_input", False)
    params: Params = {"weight_on": options.pop("weight_on", "gemm1" if early else "output")}
    scale = options.pop("routed_scale", options.pop("routed_scaling_factor", 1.0))
    keeps_weight = options.pop("no_combine_keep_router_weight", False)
    if options.pop("no_combine", False):
        # SGLang leaves the router weight and the scale to whoever sums.
        params["unsummed"], scale = True, 1.0
        if not keeps_weight and not early:
            tensors["topk_weights"] = torch.ones_like(tensors["topk_weights"])
    if "unsummed" in options:
        params["unsummed"] = options.pop("unsummed")
    return params if scale == 1 else {**params, "routed_scale": float(scale)}
