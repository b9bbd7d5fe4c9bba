"""What a layer case asks for, in the words of a case line. An adapter refuses what it cannot pass on."""

from collections.abc import Collection

from moecheck._declaration import Params, Tensors

# Tensors that the scheme or another option already accounts for.
_IMPLIED = {"x", "w13", "w2", "w13_scale", "w2_scale", "w13_scale2", "w2_scale2", "topk_ids", "topk_weights"}
_OPTION_OF_TENSOR = {
    "b13": "expert_bias",
    "b2": "expert_bias",
    "x_scale": "scales=static",
    "act_scale": "scales=static",
    "w13_zero": "zero_points",
    "w2_zero": "zero_points",
    "expert_map": "ep",
    "logits": "route=logits",
    "router_weight": "route=router",
    "router_bias": "route=router",
    "bias": "bias",
    "tid2eid": "vocabulary",
    "input_ids": "vocabulary",
}
ROUTING = ("route=logits", "route=router", "bias")


def options_of(tensors: Tensors, params: Params) -> set[str]:
    shared = "shared=fused" if params.get("shared_fused") else "shared=separate"
    # A tensor that is new to us counts under its own name, so it is refused.
    options = {
        shared if name.startswith("shared_") else _OPTION_OF_TENSOR.get(name, name)
        for name in tensors.keys() - _IMPLIED
    }
    per_tensor = tensors.get("w13_scale" if params["scheme"] == "fp8_tensor" else "w13_scale2")
    flags = {
        "split_scales": per_tensor is not None and per_tensor.numel() > len(per_tensor),
        "row_padding": not all(tensors[name].is_contiguous() for name in ("x", "logits") if name in tensors),
        "dtype=fp16": params["dtype"] == "fp16",
        f"weight_on={params['weight_on']}": params["weight_on"] != "output",
        "unsummed": params["unsummed"],
        "fnuz": params.get("fnuz"),
    }
    return options | {option for option, is_set in flags.items() if is_set}


def activation_of(params: Params) -> str:
    """The function's name, after "ungated" if so, and before those of alpha, beta and limit that are set."""
    name = params["activation"]
    extras = {
        "alpha": name != "situ" and params["alpha"] != 1,
        "beta": name != "situ" and params["beta"] != 0,
        "limit": name != "silu_step" and "limit" in params,
    }
    words = "+".join([name, *(extra for extra, is_set in extras.items() if is_set)])
    return words if params["gated"] else f"ungated {words}"


# Gated SiLU with any of its three parameters.
SWIGLU = tuple(f"silu{a}{b}{c}" for a in ("", "+alpha") for b in ("", "+beta") for c in ("", "+limit"))
GPT_OSS = "silu+alpha+beta+limit"


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


def require_layer(
    entry: str,
    tensors: Tensors,
    params: Params,
    *,
    schemes: Collection[str],
    activations: Collection[str],
    options: Collection[str],
) -> None:
    """Refuses a case that `entry`, the library's function, has no arguments for."""
    require(params["op"] == "moe_layer", "it runs whole layers only")
    require(params["scheme"] in schemes, f"{entry} does not take the scheme {params['scheme']}")
    activation = activation_of(params)
    require(activation in activations, f"{entry} does not take the activation {activation}")
    for option in sorted(options_of(tensors, params).difference(options)):
        require(not option.startswith("route="), f"{entry} does not route; use route=given")
        require(option != "shared=separate", "a separate shared expert is no part of it; use shared=none")
        raise NotImplementedError(f"{entry} does not take {option}")
