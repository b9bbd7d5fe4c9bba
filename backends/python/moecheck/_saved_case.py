"""A failure's file, or any other case file, as tensors."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moecheck._commands import Results, check
from moecheck._declaration import Kernel, Params, Profile, Tensors
from moecheck._params import for_kernel

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class SavedCase:
    """A failure's file, as `load` returns it."""

    path: Path
    params: Params  # in the form in which a kernel gets them
    inputs: Tensors = field(repr=False)  # the kernel's tensors, weights included
    outputs: Tensors = field(repr=False)  # what the kernel gave
    expected: Tensors = field(repr=False)  # the reference's outputs and stages
    stage: str | None  # the first of `outputs` that is wrong
    wrong: torch.Tensor | None = field(repr=False)  # True where that stage is wrong
    shrunk_case: str | None
    result: dict[str, Any] = field(repr=False)  # the result of judging `outputs` again
    report: str = field(repr=False)

    def replay(self, kernel: Kernel | str, *, shrunk: bool = False, **options: Any) -> Results:
        """Runs `moecheck.check` on this case, or with `shrunk` on the smallest one that failed so."""
        __tracebackhide__ = True
        if shrunk and self.shrunk_case is None:
            raise ValueError(f"{self.path} names no shrunk case")
        return check(kernel, self.shrunk_case if shrunk and self.shrunk_case else self.path, **options)


def load(file: str | os.PathLike[str], profile: Profile | None = None) -> SavedCase:
    """Opens a failure's file, with its inputs, outputs and expected stages.

    The stored outputs are judged again, by the profile that they failed under unless one is given.
    """
    from moecheck._entry import ask, profile_fields

    answer, tensors = ask(
        {"command": "load", "file": os.fspath(file), "profile": profile_fields(profile)}, {}
    )

    def under(prefix: str) -> Tensors:
        return {
            name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)
        }

    return SavedCase(
        path=Path(file),
        params={**for_kernel(answer["params"], "default"), "stages": []},
        inputs=under("input."),
        outputs=under("output."),
        expected=under("expected."),
        stage=answer.get("stage"),
        wrong=tensors["wrong"].bool() if "wrong" in tensors else None,
        shrunk_case=answer["shrunk_case"] or None,
        result=json.loads(answer["result"]),
        report=answer["report"].strip("\n"),
    )
