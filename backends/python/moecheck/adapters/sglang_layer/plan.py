"""What SGLang does with a case under a tactic. It is found by building the layer without memory."""

from dataclasses import dataclass
from typing import Any

import torch

from moecheck.adapters._options import require
from moecheck.adapters.sglang_layer import refusals
from moecheck.adapters.sglang_layer.formats import Format, format_of, parameter_names
from moecheck.adapters.sglang_layer.limits import is_w4afp8, require_runnable
from moecheck.adapters.sglang_layer.server import VARIANTS, Server, runner_names, runner_of, server_for
from moecheck.adapters.sglang_layer.spec import Spec, layer_arguments


@dataclass(frozen=True)
class Plan:
    spec: Spec
    form: Format
    server: Server
    asked: str  # the runner that the tactic names, or `auto`
    runner: str  # the one that the layer took
    method: str  # the class that loads and applies its weights

    @property
    def runs_cutlass(self) -> bool:
        return self.runner == "cutlass" or is_w4afp8(self.runner)

    @property
    def interleaved(self) -> bool:
        return _is_interleaved(self.spec, self.form)


def tactics_for(spec: Spec) -> list[str]:
    """`auto`, and each runner that takes the layer itself. One that crashes stays, to be reported."""
    offered, reasons = [], []
    for tactic in (*runner_names(), *VARIANTS):
        try:
            plan_for(spec, tactic)
        except Exception as error:
            if refusals.is_ours(error):
                reasons.append(str(error))
                continue
        offered.append(tactic)
    require(offered, reasons[0] if reasons else "")
    return offered


@refusals.cached
def plan_for(spec: Spec, tactic: str) -> Plan:
    asked = runner_of(tactic)
    form = format_of(spec, asked)
    require(spec.held > 0, "each of its ranks holds an expert")
    server = server_for(spec, form, tactic)
    require(server.fuses_shared_experts or not spec.shared, f"{server.runner} keeps shared experts apart")
    with server.active(), torch.device("meta"):
        layer = new_layer(spec, form, server)
    method = type(layer.scheme or layer.quant_method).__name__
    runner = _runner_of(layer, method)
    require(asked in ("auto", runner), f"fell back to {runner}")
    for name in parameter_names(spec, form):
        require(getattr(layer, name, None) is not None, f"{method} has no parameter {name}")
    require_runnable(spec, runner, method)
    return Plan(spec, form, server, asked, runner, method)


def new_layer(spec: Spec, form: Format, server: Server, **arguments: Any) -> Any:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    layer = FusedMoE(
        layer_id=0,
        prefix="model.layers.0.mlp.experts",
        quant_config=server.quant_config,
        gate_up_interleaved=_is_interleaved(spec, form),
        **layer_arguments(spec),
        **arguments,
    )
    layer.moe_runner_config.no_combine_keep_router_weight = spec.unsummed
    return layer


def _is_interleaved(spec: Spec, form: Format) -> bool:
    """gpt-oss alternates the rows of gate and up."""
    return spec.is_gpt_oss and form.method == "mxfp4"


def _runner_of(layer: Any, method: str) -> str:
    backend = layer.runner_backend
    if backend is None:
        return method  # it calls a kernel itself
    require(not backend.is_lora(), f"{backend.value} runs only inside SGLang's LoRA wrapper")
    if getattr(layer.quant_method, "_aiter_runner", None) is not None:
        return "aiter"
    # With any other name this method builds no runner, and its first call raises an AttributeError.
    calls_cutlass = backend.is_cutlass() and not getattr(layer.quant_method, "is_fp4_expert", False)
    has_runner = method != "Fp8MoEMethod" or layer.runner is not None or calls_cutlass
    require(has_runner, f"{method} has no runner {backend.value}")
    return str(backend.value)
