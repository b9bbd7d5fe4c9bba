"""vLLM's MoE layer and its weight loader, with each of its back ends as a tactic. See docs/adapters.md."""

from dataclasses import replace
from typing import Any

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters import _rows
from moecheck.adapters._options import require
from moecheck.adapters.vllm_layer import arithmetic, grouped, loader_steps, steps, tactics
from moecheck.adapters.vllm_layer.layer import Layer
from moecheck.adapters.vllm_layer.process import DEVICE
from moecheck.adapters.vllm_layer.spec import OPT_IN_SCHEMES, Spec, spec_of
from moecheck.adapters.vllm_layer.tables import tuned_rows


def _spec(tensors: Tensors, params: Params) -> Spec:
    if params["op"] != "experts":
        require(not params.get("quantized_x"), "vLLM's layer takes codes and scales only as masked rows")
        return spec_of(tensors, params)
    require(params["rows"] == "masked", "its classes take masked rows; `deepgemm` takes contiguous ones")
    return spec_of(*_rows.as_layer(tensors, params))


def _tactic(params: Params) -> tactics.Tactic:
    """`default` is the one tactic of `--backend vllm`."""
    tactic = tactics.named("triton" if params["tactic"] == "default" else params["tactic"])
    if params["op"] != "experts":
        return tactic
    require(tactic.is_batched or tactic.backend == "auto", "only the batched classes take masked rows")
    return replace(tactic, is_batched=True)


def _tactics(tensors: Tensors, params: Params) -> list[str]:
    if params["op"] in steps.STEPS:
        return steps.offered(tensors, params)
    spec = _spec(tensors, params)
    if params["op"] == "experts":
        return tactics.offered_for_masked_rows(spec)
    return tactics.offered(spec, len(tensors["x"]))


def _accept(tensors: Tensors, params: Params) -> None:
    if params["op"] in steps.STEPS:
        steps.chosen(tensors, params).accept(tensors, params)
    elif params["op"] == "experts":
        spec, tactic = _spec(tensors, params), _tactic(params)
        tactics.require_taken(spec, tactic, tokens=0)
        grouped.require_rows(loader_steps.loaded(spec, tactic).traits, params)
    else:
        tactics.require_taken(_spec(tensors, params), _tactic(params), len(tensors["x"]))


def _profile(tensors: Tensors, params: Params) -> dict[str, Any] | None:
    if params["op"] in steps.STEPS:
        fields = steps.profile_of(tensors, params)
    elif params["op"] == "experts":
        spec, tactic = _spec(tensors, params), _tactic(params)
        capacity = _rows.rows_of(tensors, params).values.shape[1]
        fields = loader_steps.fields_of(spec, tactic, spec.experts * grouped.expected_rows(params, capacity))
        fields |= arithmetic.of_masked_rows(spec, loader_steps.loaded(spec, tactic).traits.name, capacity)
    else:
        spec, tactic = _spec(tensors, params), _tactic(params)
        fields = loader_steps.fields_of(spec, tactic, len(tensors["x"]))
        fields |= arithmetic.of_layer(spec, loader_steps.loaded(spec, tactic).traits.name)
    return {"name": "vllm-layer", **fields} if fields else None


def _prepare(weights: Tensors, params: Params) -> Tensors:
    if params["op"] in steps.STEPS:
        return weights
    spec, tactic = _spec(weights, params), _tactic(params)
    if params["op"] == "experts":
        weights, params = _rows.as_layer(weights, params)
    return {"layer": Layer(spec, tactic, weights, params)}


def _run(tensors: Tensors, params: Params) -> Any:
    if params["op"] in steps.STEPS:
        return steps.chosen(tensors, params).run(tensors, params)
    layer: Layer = tensors["layer"]
    return layer.on_masked_rows(tensors, params) if params["op"] == "experts" else layer(tensors, params)


_LAYER_FEATURES = ("routed_scale", "group_size", "zero_experts", *OPT_IN_SCHEMES)
_DECLARED: dict[str, Any] = {
    "requires": ["vllm"],
    "device": DEVICE,
    "accept": _accept,
    "profile": _profile,
    "prepare": _prepare,
    "stages": ["topk_ids", "topk_weights"],
    # Its routers never repeat an expert, and give the id -1 only to whole rows of padding.
    "repeated_slots": False,
    "empty_slots": False,
}

moe = backend(
    name="vllm-layer",
    features=(*_LAYER_FEATURES, *_rows.FEATURES, *steps.STEPS),
    tactics=_tactics,
    tuning_tables=lambda: tuned_rows("triton"),
    **_DECLARED,
)(_run)
triton_moe = backend(
    name="vllm", features=_LAYER_FEATURES, tuning_tables=lambda: tuned_rows("default"), **_DECLARED
)(_run)
