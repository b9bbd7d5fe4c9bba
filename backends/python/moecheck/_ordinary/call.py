"""From a case to the arguments of a function that has the ordinary signature."""

import enum
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck._formats import INTEGER_GROUPS, formats_of, scheme_of
from moecheck._ordinary.activations import BY_NAME, INTERLEAVED, PLAIN
from moecheck._ordinary.layer import KEYWORDS
from moecheck._ordinary.schemes import FLAGS, UINT8_ZERO
from moecheck.adapters._options import require
from moecheck.adapters._weights import as_loaded, interleave_halves
from moecheck.tensors import typed

POSITIONAL = ("x", "w13", "w2", "topk_weights", "topk_ids")
_ACTIVATION_KEYS = ("activation", "gated", "alpha", "beta", "limit")


class OrdinaryCall:
    def __init__(
        self,
        function: Callable[..., Any],
        schemes: Collection[str],
        activations: Collection[str],
        id_dtype: torch.dtype,
    ) -> None:
        self._function = function
        self._labels = {_label(scheme, scheme.endswith("_fnuz")) for scheme in schemes}
        self._activations = activations
        self._id_dtype = id_dtype
        parameters = list(inspect.signature(function).parameters.values())
        self._named = {
            each.name: each
            for each in parameters[len(POSITIONAL) :]
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        for name in activations:
            if name not in BY_NAME or (name != "silu" and "activation" not in self._named):
                raise ValueError(
                    f"'{name}' must be one of {', '.join(BY_NAME)}, and the function must name `activation`"
                )
        if any(scheme not in ("bf16", "fp16") for scheme in schemes) and not self._keyword_for("w13_scale"):
            raise TypeError("a function for quantized schemes must name w1_scale and w2_scale")

    def accept(self, tensors: Tensors, params: Params) -> None:
        self._keywords(tensors, params)

    def prepare(self, weights: Tensors, params: Params) -> Tensors:
        """The weights as the frameworks hold them."""
        held = dict(weights)
        if self._activation_name(params) == INTERLEAVED:
            for name in held.keys() & {"w13", "w13_scale", "w13_zero", "b13"}:
                if held[name].dim() > 1:
                    held[name] = interleave_halves(held[name])
        held, form = as_loaded(held, params), formats_of(params["scheme"]).weights
        for name in ("w13", "w2"):
            if form == "int8_group":
                held[name] = held[name].view(torch.uint8) ^ UINT8_ZERO
            if form == "nvfp4":
                held[f"{name}_scale"] = typed(held, params, f"{name}_scale")
            if (zero := held.get(f"{name}_zero")) is not None and f"{name}_zero" not in self._named:
                held[f"{name}_zero"] = zero[:, 0::2] | (zero[:, 1::2] << 4)
        return held

    def __call__(self, tensors: Tensors, params: Params) -> Any:
        x, ids = tensors["x"].contiguous(), tensors["topk_ids"].to(self._id_dtype)
        return self._function(
            x, tensors["w13"], tensors["w2"], tensors["topk_weights"], ids, **self._keywords(tensors, params)
        )

    def _keyword_for(self, name: str) -> str | None:
        return next((key for key in (*KEYWORDS.get(name, ()), name) if key in self._named), None)

    def _keywords(self, tensors: Tensors, params: Params) -> dict[str, Any]:
        """Raises NotImplementedError if the case needs what the function does not name."""
        self._require_layer(tensors, params)
        keywords: dict[str, Any] = {}
        for name in [name for name in tensors if name not in POSITIONAL]:
            keyword = self._keyword_for(name)
            require(keyword, f"it has no parameter for {(*KEYWORDS.get(name, ()), name)[0]}")
            keywords[str(keyword)] = tensors[name]
        scheme, group = params["scheme"], params.get("group_size")
        weights, activations = formats_of(scheme)
        offered = {
            **{flag: scheme in schemes for flag, schemes in FLAGS.items()},
            **dict.fromkeys(("per_channel_quant", "per_out_ch_quant"), weights in ("fp8_channel", "int8")),
            "per_act_token_quant": activations in ("fp8_token", "int8"),
            "block_shape": {
                "fp8_block": [group or 128] * 2,
                "mxfp8": [1, 32],
                **{form: [0, group] for form in INTEGER_GROUPS},
            }.get(weights),
            "scheme": scheme,
            "group_size": group,
            "global_num_experts": params["experts"],
            "inplace": False,
            **self._activation_keywords(params),
            **self._weighting_keywords(params),
        }
        # A parameter without a default must get something, also where the case has no such tensor.
        absent = {
            key: None
            for name in KEYWORDS
            if (key := self._keyword_for(name)) and self._named[key].default is inspect.Parameter.empty
        }
        return absent | {key: value for key, value in offered.items() if key in self._named} | keywords

    def _require_layer(self, tensors: Tensors, params: Params) -> None:
        require(
            params["op"] == "moe_layer" and "topk_ids" in tensors,
            "the case is a single step or needs a router; it runs only whole layers whose routing is given",
        )
        weights = formats_of(params["scheme"]).weights
        label = _label(params["scheme"], bool(params.get("fnuz")))
        require(label in self._labels, "the scheme is not among its `schemes`")
        require(
            weights in INTEGER_GROUPS
            or "group_size" not in params
            or "group_size" in self._named
            or (weights == "fp8_block" and "block_shape" in self._named),
            "it has no parameter for the size of its blocks",
        )
        require(params["dtype"] == "bf16" or "fp16" in self._labels, "fp16 is not among its `schemes`")
        require("shared_scheme" not in params, "it has no shared expert")
        halves = (
            tensors.get(name) for name in ("w13_scale2", "w13_scale" if weights == "fp8_tensor" else "")
        )
        require(
            all(scale is None or scale.dim() == 1 for scale in halves), "it takes one scale for gate and up"
        )

    def _activation_name(self, params: Params) -> str | None:
        own = {key: params[key] for key in _ACTIVATION_KEYS if key in params}
        return next((name for name in self._activations if _same(BY_NAME[name], own)), None)

    def _activation_keywords(self, params: Params) -> dict[str, Any]:
        name = self._activation_name(params)
        if name is not None:
            require(
                name != INTERLEAVED or formats_of(params["scheme"]).weights != "fp8_block",
                "interleaved rows would split its blocks",
            )
            default = self._named["activation"].default if "activation" in self._named else None
            return {
                "activation": type(default)(name) if isinstance(default, enum.Enum) else name,
                "is_gated": params["gated"],
            }
        # What remains is SiLU with parameters of moecheck's own names, or SGLang's plain clamp.
        require(
            "silu" in self._activations and params["activation"] == "silu",
            "the activation is not among its `activations`",
        )
        keywords = {}
        for key in _ACTIVATION_KEYS[1:]:
            if params.get(key) != PLAIN.get(key):
                keyword = "swiglu_limit" if key == "limit" and key not in self._named else key
                require(keyword in self._named, f"it has no parameter for {key}")
                keywords[keyword] = params[key]
        return keywords

    def _weighting_keywords(self, params: Params) -> dict[str, Any]:
        place, scale = params["weight_on"], params.get("routed_scale", 1.0)
        early = place == "gemm1" and "apply_router_weight_on_input" in self._named
        require(
            place == "output" or early or "weight_on" in self._named,
            f"it has no parameter for weight_on={place}",
        )
        require(not params["unsummed"] or "unsummed" in self._named, "it has no parameter for unsummed")
        require(
            scale == 1 or self._named.keys() & {"routed_scale", "routed_scaling_factor"},
            "it has no parameter for routed_scaling_factor",
        )
        return {
            "apply_router_weight_on_input": early,
            "weight_on": place,
            "unsummed": params["unsummed"],
            "routed_scale": scale,
            "routed_scaling_factor": scale,
        }


def _label(scheme: str, fnuz: bool) -> str:
    return scheme_of(formats_of(scheme)) + ("_fnuz" if fnuz else "")


def _same(named: Params, own: Params) -> bool:
    """Parameters come as float32."""
    return named.keys() == own.keys() and all(
        abs(value - own[key]) < 1e-6 if isinstance(value, float) else value == own[key]
        for key, value in named.items()
    )
