"""The frameworks' names for activations."""

from typing import Any

from moecheck._declaration import Params

PLAIN: Params = {"activation": "silu", "gated": True, "alpha": 1.0, "beta": 0.0}
_GPT_OSS: Params = {**PLAIN, "alpha": 1.702, "beta": 1.0, "limit": 7.0}
INTERLEAVED = "swigluoai"
BY_NAME: dict[str, Params] = {
    **{name: {**PLAIN, "activation": name} for name in ("silu", "gelu", "gelu_tanh", "relu2")},
    **{
        f"{name}_no_mul": {**PLAIN, "activation": name, "gated": False}
        for name in ("silu", "gelu", "gelu_tanh", "relu2")
    },
    "swiglustep": {**PLAIN, "activation": "silu_step", "limit": 7.0},
    INTERLEAVED: _GPT_OSS,
    "swigluoai_uninterleave": _GPT_OSS,
}


def take_activation(options: dict[str, Any]) -> tuple[Params, bool]:
    """Removes the options that concern it. Also tells whether the rows of gate and up alternate."""
    given = options.pop("activation", "silu")
    name = getattr(given, "value", given)  # vLLM has an enum
    params = dict(BY_NAME.get(name, {"activation": name}))
    interleaved = name == INTERLEAVED
    is_vllms = options.pop("from_quant_config", False)
    sglang_interleaves = options.pop("gate_up_interleaved", not is_vllms)
    limit = options.pop("gemm1_limit", options.pop("gemm1_clamp_limit", None))
    if "gemm1_alpha" in options:
        params["alpha"] = options.pop("gemm1_alpha")
        if name == "silu" and not is_vllms:
            params["beta"], interleaved = 1.0, sglang_interleaves
    elif limit is not None and name == "silu" and not is_vllms:
        params["activation"] = "silu_step"  # SGLang clamps after the function here
    if limit is not None:
        params["beta" if name == "situ" else "limit"] = limit
    aliases = {"gemm1_beta": "beta", "swiglu_limit": "limit", "is_gated": "gated"}
    for key in (*aliases, "alpha", "beta", "limit", "gated"):
        if key in options:
            params[aliases.get(key, key)] = options.pop(key)
    return params, options.pop("interleaved", interleaved)
