"""SGLang's FusedMoE, built and loaded as a server does it. See docs/adapters.md."""

import os
from collections.abc import Callable, Collection
from typing import Any

from moecheck._declaration import Kernel, Params, Tensors, backend
from moecheck.adapters._options import require
from moecheck.adapters._weights import require_native_fp8, router_weights
from moecheck.adapters.sglang_layer import tables
from moecheck.adapters.sglang_layer.arithmetic import profile_of
from moecheck.adapters.sglang_layer.layer import Layer
from moecheck.adapters.sglang_layer.plan import Plan, plan_for, tactics_for
from moecheck.adapters.sglang_layer.spec import OPT_IN_SCHEMES, SCHEMES, Spec, spec_of

# Else the first call of each shape compiles DeepGEMM for 16,384 batch sizes. SGLang reads this on import.
os.environ.setdefault("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "0")

_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer"


def _spec_here(tensors: Tensors, params: Params) -> Spec:
    spec = spec_of(tensors, params)
    require_native_fp8(params)
    return spec


def _declare(
    name: str,
    tactic_of: Callable[[Params], str],
    schemes: Collection[str] = SCHEMES,
    needs: Collection[str] = (),
    **more: Any,
) -> Kernel:
    def plan(tensors: Tensors, params: Params) -> Plan:
        spec = _spec_here(tensors, params)
        require(spec.scheme in schemes, f"{name} does not take the scheme {spec.scheme}")
        return plan_for(spec, tactic_of(params))

    def profile(tensors: Tensors, params: Params) -> dict[str, Any] | None:
        chosen = plan(tensors, params)
        return profile_of(
            chosen, len(tensors["x"]), chosen.runner == "flashinfer_trtllm" and "routing" in params
        )

    def prepare(weights: Tensors, params: Params) -> Tensors:
        return {"layer": Layer(plan(weights, params), weights, params), **router_weights(weights)}

    def kernel(tensors: Tensors, params: Params) -> Any:
        return tensors["layer"](tensors, params)

    return backend(
        name=name,
        requires=[*needs, _LAYER],
        device="cuda",
        features=["routed_scale", "group_size", "zero_experts", *OPT_IN_SCHEMES],
        accept=plan,
        profile=profile,
        prepare=prepare,
        stages=["topk_ids", "topk_weights"],
        **more,
    )(kernel)


moe = _declare(
    "sglang-layer",
    lambda params: params["tactic"],
    tactics=lambda tensors, params: tactics_for(_spec_here(tensors, params)),
    tuning_tables=lambda: tables.tuned_rows("triton"),
    repeated_slots=False,  # no top-k router names an expert twice, and some runners rely on that
)

triton_moe = _declare("sglang", lambda _: "triton", tuning_tables=lambda: tables.tuned_rows("default"))
fp8_moe = _declare("sglang-fp8", lambda _: "auto", ("fp8_tensor", "fp8_block", "mxfp8"), repeated_slots=False)
quark_moe = _declare("sglang-quark", lambda _: "auto", ("mxfp4",), ("aiter",), repeated_slots=False)
trtllm_moe = _declare(
    "sglang-trtllm",
    lambda params: "flashinfer_trtllm" if "routing" in params else "flashinfer_trtllm_routed",
    needs=("flashinfer.fused_moe",),
    repeated_slots=False,
)
