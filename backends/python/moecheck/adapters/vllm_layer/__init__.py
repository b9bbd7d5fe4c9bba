"""vLLM's MoE layer, from its weight loader on, with any of its back ends. docs/vllm.md explains."""

from typing import Any

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters.vllm_layer import loader_steps, tactics
from moecheck.adapters.vllm_layer.layer import Layer
from moecheck.adapters.vllm_layer.process import DEVICE
from moecheck.adapters.vllm_layer.spec import spec_of
from moecheck.adapters.vllm_layer.tables import tuned_rows


def _tactic(params: Params) -> tactics.Tactic:
    """`default` is the one tactic of `--backend vllm`."""
    return tactics.named("triton" if params["tactic"] == "default" else params["tactic"])


def _accept(tensors: Tensors, params: Params) -> None:
    tactics.require_taken(spec_of(tensors, params), _tactic(params), len(tensors["x"]))


def _profile(tensors: Tensors, params: Params) -> dict[str, Any] | None:
    return loader_steps.profile_of(spec_of(tensors, params), _tactic(params), len(tensors["x"]))


def _prepare(weights: Tensors, params: Params) -> Tensors:
    return {"layer": Layer(spec_of(weights, params), _tactic(params), weights, params)}


def _run(tensors: Tensors, params: Params) -> Tensors:
    layer: Layer = tensors["layer"]
    return layer(tensors, params)


_DECLARED: dict[str, Any] = {
    "requires": ["vllm"],
    "device": DEVICE,
    "accept": _accept,
    "profile": _profile,
    "prepare": _prepare,
    "features": ["routed_scale"],
    "stages": ["topk_ids", "topk_weights"],
    # Its routers never repeat an expert, and give the id -1 only to whole rows of padding.
    "repeated_slots": False,
    "empty_slots": False,
}

moe = backend(
    name="vllm-layer",
    tactics=lambda tensors, params: tactics.offered(spec_of(tensors, params), len(tensors["x"])),
    tuning_tables=lambda: tuned_rows("triton"),
    **_DECLARED,
)(_run)
triton_moe = backend(name="vllm", tuning_tables=lambda: tuned_rows("default"), **_DECLARED)(_run)
