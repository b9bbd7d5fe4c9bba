"""What a tactic's name stands for: `auto`, `BACKEND`, `BACKEND:tuned` or `BACKEND:TILE`."""

from dataclasses import dataclass

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import require
from moecheck.adapters.flashinfer_layer import inputs, profiles
from moecheck.adapters.flashinfer_layer.backends import Backend, all_backends, all_families, default_backends
from moecheck.adapters.flashinfer_layer.configuration import require_expressible

AUTO = "auto"


@dataclass(frozen=True)
class Tactic:
    pool: tuple[Backend, ...]  # they take the same inputs, and have the same profile
    tuned: bool
    tile: str | None = None


def named(tensors: Tensors, params: Params) -> Tactic:
    require_expressible(tensors, params)
    if params["tactic"] == AUTO:
        return Tactic(_default_pool(params), tuned=True)
    name, _, tile = params["tactic"].partition(":")
    backends = {backend.name: backend for backend in all_backends(params)}
    if name not in backends:
        exists = name.removesuffix("-a16") in all_families()
        reason = "is not for this device, scheme and dtype" if exists else "is not in this FlashInfer"
        raise NotImplementedError(f"{name} {reason}; it has {', '.join(backends) or 'no other'}")
    if tile == "tuned":
        return Tactic((backends[name],), tuned=True)
    return Tactic((backends[name],), tuned=False, tile=tile or None)


def _default_pool(params: Params) -> tuple[Backend, ...]:
    """One call gives all candidates the same activations, and a result has one profile."""
    defaults = default_backends(params)
    require(defaults, "no default back end of MoELayer is for this device, scheme and dtype")

    def kind(backend: Backend) -> object:
        return inputs.is_quantized_by_caller(backend), profiles.of_backend(backend)

    return tuple(each for each in defaults if kind(each) == kind(defaults[0].owner_of_weights))
