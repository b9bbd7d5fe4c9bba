"""The back ends of the installed vLLM, and which of them it would run for a layer."""

import functools
from typing import get_args

from vllm.config.kernel import InTreeMoEBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import map_unquantized_backend
from vllm.platforms import current_platform

from moecheck.adapters._options import require
from moecheck.adapters.vllm_layer import batched, process
from moecheck.adapters.vllm_layer.building import Refusal, Tactic, build_without_weights
from moecheck.adapters.vllm_layer.spec import SIXTEEN_BIT, Spec

__all__ = ["Tactic", "named", "offered", "offered_for_masked_rows", "require_taken"]

_BATCHED = "batched_"


@functools.cache
def _all() -> dict[str, Tactic]:
    """Each value of --moe-backend, `auto` first, and then each with the batched format of low-latency EP."""
    process.start()
    names = [*get_args(InTreeMoEBackend), *current_platform.get_moe_backends()]
    plain = [name for name in names if name != "auto" and not name.startswith(_BATCHED)]
    return {
        **{name: Tactic(name, is_batched=False) for name in ("auto", *plain)},
        **{_BATCHED + name: Tactic(name, is_batched=True) for name in plain},
    }


def named(name: str) -> Tactic:
    require(name in _all(), f"this vLLM has no MoE back end {name}")
    return _all()[name]


def offered(spec: Spec, tokens: int) -> list[str]:
    names = [name for name, tactic in _all().items() if _refusal(spec, tactic, tokens) is None]
    if not names:
        require_taken(spec, named("auto"), tokens)
    return names


def offered_for_masked_rows(spec: Spec) -> list[str]:
    require_taken(spec, Tactic("auto", is_batched=True), tokens=0)
    return [name for name, tactic in _all().items() if tactic.is_batched and not _vllms_refusal(spec, tactic)]


def require_taken(spec: Spec, tactic: Tactic, tokens: int) -> None:
    refusal = _refusal(spec, tactic, tokens)
    require(refusal is None, str(refusal))


def _refusal(spec: Spec, tactic: Tactic, tokens: int) -> str | None:
    if tactic.is_batched and not batched.fits(spec, tokens):
        return "the batched format is for decoding, and these tokens need too large a block for each expert"
    return _vllms_refusal(spec, tactic)


@functools.cache
def _vllms_refusal(spec: Spec, tactic: Tactic) -> str | None:
    try:
        method = build_without_weights(spec, tactic).routed_experts.quant_method
    except Refusal as refusal:
        return str(refusal)
    if spec.scheme in SIXTEEN_BIT and _is_ignored_when_unquantized(tactic):
        return f"fell back to {(method.experts_cls or type(method)).__name__}"
    return None


def _is_ignored_when_unquantized(tactic: Tactic) -> bool:
    """A model may leave some layers unquantized, so vLLM takes some quantized kernels' names for `auto`."""
    if tactic.backend == "auto" or tactic.backend in current_platform.get_moe_backends():
        return False
    try:
        map_unquantized_backend(tactic.backend)
    except ValueError:
        return True
    return bool(current_platform.is_out_of_tree())
