"""The back ends that the installed `MoELayer` knows."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from moecheck._declaration import Params
from moecheck.adapters.flashinfer_layer.configuration import WEIGHT_ONLY_SCHEMES, quant_config

_MOST_FROST_TOKENS = 8


@dataclass(frozen=True)
class Backend:
    """One of its config classes, for one pair of formats."""

    config: Any
    quant: Any
    weight_only: bool  # the scheme quantizes activations, and this does not

    @property
    def family(self) -> str:
        return type(self.config).__name__.removesuffix("Config")

    @property
    def name(self) -> str:
        return self.family + ("-a16" if self.weight_only else "")

    @property
    def runner_class(self) -> Any:
        return _runner_classes()[type(self.config)]

    @property
    def owner_of_weights(self) -> "Backend":
        """Itself, or the back end whose prepared weights it reads."""
        if hasattr(self.config, "prepare_weights"):
            return self
        aliases = self.runner_class.weight_view_aliases
        others = _for_formats(self.quant, self.weight_only)
        return next((other for other in others if other.runner_class.backend_key in aliases), self)

    @property
    def skips_empty_slots(self) -> bool:
        """FlashInfer defines no behaviour for a negative id in the others."""
        is_frost_on_mx = self.family == "FrostLowLatency" and self.quant.activation.name == "MXFP8"
        return bool(self.runner_class.supports_expert_parallelism or is_frost_on_mx)


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def all_backends(params: Params) -> list[Backend]:
    """Returns the back ends for this device and the case's formats."""
    found = _for_formats(quant_config(params, weight_only=False), weight_only=False)
    if params["scheme"] in WEIGHT_ONLY_SCHEMES:
        found += _for_formats(quant_config(params, weight_only=True), weight_only=True)
    return found


def default_backends(params: Params) -> list[Backend]:
    """Returns the back ends that a `MoEConfig` has when it names none."""
    from flashinfer.fused_moe.api import _DEFAULT_BACKEND

    quant = quant_config(params, weight_only=False)
    return [Backend(config, quant, False) for config in _DEFAULT_BACKEND if _serves(type(config), quant)]


def all_families() -> list[str]:
    return [config.__name__.removesuffix("Config") for config in _runner_classes()]


def _runner_classes() -> dict[Any, Any]:
    from flashinfer.fused_moe.layer import _BACKEND_RUNNERS

    return dict(_BACKEND_RUNNERS)


def _serves(config_class: Any, quant: Any) -> bool:
    major, minor = torch.cuda.get_device_capability()
    runner = _runner_classes().get(config_class)
    return bool(runner and config_class.supported(10 * major + minor) and runner.supports_quant(quant))


def _for_formats(quant: Any, weight_only: bool) -> list[Backend]:
    return [Backend(_widest(cls), quant, weight_only) for cls in _runner_classes() if _serves(cls, quant)]


def _widest(config_class: Any) -> Any:
    config = config_class()
    if config_class.__name__ == "FrostLowLatencyConfig":
        return dataclasses.replace(config, max_num_tokens=_MOST_FROST_TOKENS)
    return config
