"""The functions that judge tensors in this process. They import torch only when they are called."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from moecheck._commands import CheckFailed
from moecheck._declaration import Profile

if TYPE_CHECKING:
    import torch


class WrongOutput(CheckFailed):
    """No correct kernel could have given this output.

    `expected` is the exact reference's output, and `wrong` is True where the kernel's is at fault.
    """

    def __init__(
        self, report: str, result: dict[str, Any], expected: torch.Tensor, wrong: torch.Tensor
    ) -> None:
        super().__init__(report, [result])
        self.expected = expected
        self.wrong = wrong


class Inconclusive(CheckFailed):
    """These tensors prove nothing, because a wrong output would pass too."""


class WeakCheck(UserWarning):
    """The output passed, on data that proves little."""


def assert_correct(
    out: Any, hidden_states: Any, w1: Any, w2: Any, topk_weights: Any, topk_ids: Any, **options: Any
) -> dict[str, Any]:
    """Raises an AssertionError unless a correct kernel could have given `out` for these arguments.

    `options` are the keywords of vLLM's and SGLang's `fused_experts`, and moecheck's own names. Returns the
    result, as results.json would have it.
    """
    __tracebackhide__ = True
    from moecheck._ordinary.assertion import judge_call

    arguments = {"x": hidden_states, "w13": w1, "w2": w2, "topk_weights": topk_weights, "topk_ids": topk_ids}
    return judge_call(out, arguments, options)


def reference(
    tensors: Mapping[str, torch.Tensor], params: Mapping[str, Any], profile: Profile = "exact"
) -> dict[str, torch.Tensor]:
    """The reference's outputs, on the CPU, for the arguments of a kernel.

    `profile` is a name or a dictionary of fields. A layer's sizes follow from its tensors. Raises
    ValueError if tensors and parameters do not fit together.
    """
    from moecheck._entry import run_reference

    return run_reference(tensors, params, profile)
