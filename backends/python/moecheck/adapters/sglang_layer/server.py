"""The settings of an SGLang server, resolved by its own code from a config.json and its flags."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moecheck.adapters._options import require
from moecheck.adapters.sglang_layer import models, refusals
from moecheck.adapters.sglang_layer.formats import Format
from moecheck.adapters.sglang_layer.spec import Spec

# Tactics `RUNNER:VARIANT`, for kernels that a runner has beside its default ones.
VARIANTS = {
    "deep_gemm:compact": {"SGLANG_DEEPGEMM_STANDARD_LAYOUT": "compact"},
    "humming:grouped": {"SGLANG_HUMMING_MOE_GEMM_TYPE": "grouped"},
}


@dataclass(frozen=True)
class _Group:
    """All that a layer reads of its process group, when it leaves the sum over ranks to its caller."""

    device: torch.device
    world_size: int


@dataclass(frozen=True)
class Server:
    architecture: str
    context: Any  # SGLang's RuntimeContext
    environment: Mapping[str, str]  # what resolving the settings set, and the tactic's variant
    quant_config: Any
    runner: str  # after the overrides for this model and device; it may still be `auto`
    fuses_shared_experts: bool
    autotunes: bool

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """SGLang's settings are global, and one worker runs every tactic."""
        from sglang.srt.runtime_context import use_context

        with use_context(self.context), _environment(self.environment):
            yield


def runner_names() -> list[str]:
    """The values of --moe-runner-backend, to which a plug-in adds its own."""
    _start()
    from sglang.srt.arg_groups.choices import MOE_RUNNER_BACKEND_CHOICES

    return list(MOE_RUNNER_BACKEND_CHOICES)


def runner_of(tactic: str) -> str:
    return tactic.partition(":")[0]


def server_for(spec: Spec, form: Format, tactic: str) -> Server:
    runner = runner_of(tactic)
    require(tactic in VARIANTS or tactic in runner_names(), f"SGLang has no runner {tactic}")
    model = models.model_of(spec) if runner == "auto" else models.PLAIN
    if form.method == "awq" and runner == "marlin":
        runner = "auto"  # AWQ's method runs Marlin, but refuses to be told so
    # By default FlashInfer's MXFP4 runner quantizes the activations on Blackwell.
    precision = "bf16" if spec.scheme == "mxfp4_a16" else "default"
    launch = _Launch(model, form.config_text, form.flag, runner, spec.dtype, spec.ep_size, precision)
    return _server(launch, tactic, spec.ep_rank)


@dataclass(frozen=True)
class _Launch:
    model: str
    quantization_config: str  # as JSON
    quantization: str | None
    runner: str
    dtype: torch.dtype
    ep_size: int
    mxfp4_precision: str


@refusals.cached
def _server(launch: _Launch, tactic: str, rank: int) -> Server:
    from sglang.srt import runtime_context
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.layers.moe.utils import initialize_moe_config

    arguments, environment = _resolved(launch)
    environment = {**environment, **VARIANTS.get(tactic, {})}
    model = model_config_of(arguments)
    index = torch.cuda.current_device()
    ranks = runtime_context.SpawnRanks(world_rank=rank, gpu_id=index)
    context = runtime_context.create_context(arguments, role="test", ranks=ranks)
    context.parallel.override_permanently(tp_group=_Group(_device(), launch.ep_size))
    with runtime_context.use_context(context), _environment(environment):
        initialize_moe_config()
        settings = runtime_context.get_exec()
        require(settings.moe.moe_a2a_backend == "none", "it needs an all-to-all between real ranks")
        return Server(
            architecture=model.hf_config.architectures[0],
            context=context,
            environment=environment,
            quant_config=_quant_config(model),
            runner=settings.moe.moe_runner_backend,
            fuses_shared_experts=not settings.moe.disable_shared_experts_fusion,
            autotunes=not context.config_leaf("disable_flashinfer_autotune"),
        )


def _device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


@refusals.cached
def _resolved(launch: _Launch) -> tuple[Any, dict[str, str]]:
    """The ServerArgs, and the environment variables that resolving them set."""
    from sglang.srt.server_args import ServerArgs

    config = models.config_of(launch.model)
    if quantization_config := json.loads(launch.quantization_config):
        config["quantization_config"] = quantization_config
    folder = tempfile.mkdtemp(dir=_models_folder().name)
    Path(folder, "config.json").write_text(json.dumps(config))
    before = dict(os.environ)
    try:
        arguments = ServerArgs(
            model_path=folder,
            device="cuda",
            dtype=str(launch.dtype).removeprefix("torch."),
            quantization=launch.quantization,
            moe_runner_backend=launch.runner,
            tp_size=launch.ep_size,
            ep_size=launch.ep_size,
            flashinfer_mxfp4_moe_precision=launch.mxfp4_precision,
        )
        arguments.resolve_once()
        return arguments, {name: value for name, value in os.environ.items() if before.get(name) != value}
    finally:
        _set_environment({name: before.get(name) for name in os.environ.keys() | before.keys()})


def _quant_config(model: Any) -> Any:
    """Builds it as SGLang's model loader does, without the minute that importing every model takes."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader.weight_utils import get_quant_config

    if model.quantization is None:
        return None
    config = get_quant_config(model, LoadConfig(), {})
    if hasattr(config, "is_fp4_experts"):
        config.is_fp4_experts = model.is_fp4_experts
    major, minor = torch.cuda.get_device_capability()
    needed = config.get_min_capability()
    require(10 * major + minor >= needed, f"{model.quantization} needs compute capability {needed / 10}")
    require(model.dtype in config.get_supported_act_dtypes(), f"{model.quantization} refuses {model.dtype}")
    return config


@functools.cache
def _start() -> None:
    from sglang.srt.plugins import load_plugins
    from sglang.srt.utils import device

    load_plugins()
    # Each resolution would start nvidia-smi twice.
    device.get_nvgpu_memory_capacity = functools.cache(device.get_nvgpu_memory_capacity)


@functools.cache
def _models_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="moecheck-")


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    _set_environment(values)
    try:
        yield
    finally:
        _set_environment(before)


def _set_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
