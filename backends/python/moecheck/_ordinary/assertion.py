"""Judges one call's output, on the caller's own tensors."""

import json
import platform
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from moecheck._assertion import Inconclusive, WeakCheck, WrongOutput
from moecheck._declaration import Params, Profile, Tensors
from moecheck._entry import as_tensor, ask, on_host, profile_fields, run_reference
from moecheck._formats import formats_of
from moecheck._ordinary.layer import layer_of
from moecheck._worker.device import architecture

# A wider bound may hide a gain, unless the output has enough distinct rows for the test in docs/verdicts.md.
_WIDE_BOUND = 0.02
_ENOUGH_ROWS = 8
_EIGHT_BIT = ("fp8_tensor", "fp8_token", "fp8_block", "mxfp8", "int8")
_TRIAL_GAIN = 1.05


def judge_call(out: Any, arguments: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    __tracebackhide__ = True
    profile, arch = options.pop("profile", None), options.pop("arch", None)
    tensors, params = layer_of(arguments, options)
    out = as_tensor(out)
    if out.numel() > 0 and out.device == tensors["x"].device and out.data_ptr() == tensors["x"].data_ptr():
        raise ValueError("the kernel wrote its result over hidden_states: pass a copy made before the call")
    arch = _architecture_behind([out, *tensors.values()]) if arch is None else arch
    judge = _Judge({name: on_host(tensor) for name, tensor in tensors.items()}, params, profile, arch)
    result, answer, found = judge(out)
    if result["status"] == "fail" and params["weight_on"] == "gemm1" and "weight_on" not in options:
        # The flag multiplies GEMM1's result in fused_experts, and x itself in vLLM's modular kernels.
        other = _Judge(judge.tensors, {**params, "weight_on": "input"}, profile, arch)
        if (second := other(out))[0]["status"] == "pass":
            judge, (result, answer, found) = other, second
    if result["status"] not in ("pass", "skipped", "unsupported"):
        expected = run_reference(judge.tensors, params, "exact")["out"]
        wrong = found["wrong"].bool() if "wrong" in found else torch.ones_like(expected, dtype=torch.bool)
        report = f"the output is wrong for {result['scheme']}{answer['report']}"
        raise WrongOutput(report, result, expected.to(out.device), wrong.reshape(out.shape).to(out.device))
    if result["status"] != "pass":
        raise Inconclusive(
            f"these tensors cannot show whether the output is right: {answer['report']}", [result]
        )
    if doubt := _doubt_about(result, judge, out):
        warnings.warn(f"the output passed, but {doubt}", WeakCheck, stacklevel=3)
    return result


class _Judge:
    def __init__(self, tensors: Tensors, params: Params, profile: Profile | None, arch: str) -> None:
        self.tensors = tensors
        self._request = {
            "command": "judge",
            "params": {"op": "moe_layer", **params},
            "profile": profile_fields(profile),
            "arch": arch,
        }

    def __call__(self, out: torch.Tensor) -> tuple[dict[str, Any], dict[str, Any], Tensors]:
        answer, found = ask(self._request, {**self.tensors, "out": out})
        return json.loads(answer["result"]), answer, found


def _architecture_behind(tensors: Iterable[torch.Tensor]) -> str:
    """Returns "", which allows any architecture, if a GPU's results may have been moved to the host."""
    for device in (tensor.device for tensor in tensors if tensor.device.type != "cpu"):
        properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        return architecture(getattr(properties, "name", ""), properties)
    return "" if torch.cuda.is_initialized() else platform.machine()


def _doubt_about(result: Mapping[str, Any], judge: _Judge, out: torch.Tensor) -> str | None:
    compared, width = result.get("elements_checked", 0), result.get("bound_width")
    if out.numel() == 0:
        return "it is empty, which proves nothing"
    if compared < out.numel():
        return f"only {compared} of its {out.numel()} values were compared: the others need not be finite"
    if (width or 0) <= _WIDE_BOUND:
        return None
    has_gain_test = formats_of(result["scheme"]).activations in _EIGHT_BIT and not result.get("declared")
    if has_gain_test and len(out.flatten(1).float().sum(1).unique()) >= _ENOUGH_ROWS:
        return None
    if judge((out.float() * _TRIAL_GAIN).to(out.dtype))[0]["status"] == "pass":
        return f"so would one that is {_TRIAL_GAIN - 1:.0%} too large. Use more tokens, or moecheck.check"
    return None
