"""moecheck from inside a test."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moecheck._declaration import Kernel, Profile
from moecheck._flags import flags_for
from moecheck._identity.naming import backend_spec
from moecheck._params import flatten
from moecheck._program import program, reference_program

if TYPE_CHECKING:
    import torch

_BAD_INPUT = 2


class CheckFailed(AssertionError):  # noqa: N818
    """A case failed, or none was checked. The message is moecheck's report."""

    def __init__(self, report: str, results: list[dict[str, Any]] | None = None) -> None:
        super().__init__(report)
        self.results = results or []


def check(kernel: Kernel | str, *cases: str | os.PathLike[str], **options: Any) -> list[dict[str, Any]]:
    """Runs `moecheck check` on a kernel, and returns the results as results.json has them.

    `kernel` is a function at the top level of its module, or anything that --backend takes. Each option is a
    flag: scheme="bf16", tokens=[1, 16], out="moecheck-out", profile={"combine": "f32"}, set={"load": "zipf"}.
    Raises CheckFailed if a case failed or none was checked, and ValueError on a bad case or option.
    """
    __tracebackhide__ = True  # pytest shows the caller's line
    if "moecheck._worker.server" in sys.modules:
        # Each worker would start another, until memory ran out.
        raise RuntimeError(
            "moecheck.check was called in a worker, which imports the kernel's module: "
            'call it in a test, or under `if __name__ == "__main__":`'
        )
    kept = options.pop("out", None)
    with tempfile.TemporaryDirectory() as scratch:
        spec, variables = (kernel, {}) if isinstance(kernel, str) else backend_spec(kernel, Path(scratch))
        environment = {"MOECHECK_PYTHON": sys.executable, **os.environ, **variables}
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        out = Path(kept or Path(scratch, "out"))
        command = [str(program()), "check", "--backend", spec, "--out", str(out)]
        command += [*flags_for(options, out), "--", *(os.fspath(case) for case in cases)]
        done = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
        if done.returncode == _BAD_INPUT:
            raise ValueError(done.stdout.strip())
        stored = out / "results.json"
        results: list[dict[str, Any]] = json.loads(stored.read_bytes())["results"] if stored.exists() else []
        loses_files = not kept and any(out.glob("failures/*"))
    if done.returncode != 0:
        advice = "\nPass out=FOLDER to keep the files named above." if loses_files else ""
        raise CheckFailed(f"moecheck exited with code {done.returncode}\n{done.stdout}{advice}", results)
    return results


def reference(
    tensors: Mapping[str, torch.Tensor], params: Mapping[str, Any], profile: Profile = "exact"
) -> dict[str, torch.Tensor]:
    """The reference's outputs, on the CPU, for the arguments of a kernel.

    `profile` is a name or a dictionary of fields. A layer's sizes follow from its tensors. Raises
    ValueError if tensors and parameters do not fit together.
    """
    from moecheck._case_file import read_tensors, write_case

    fields = {"name": profile} if isinstance(profile, str) else flatten(profile)
    with tempfile.TemporaryDirectory() as scratch:
        case, outputs = Path(scratch, "case.safetensors"), Path(scratch, "outputs.safetensors")
        write_case(case, tensors, params)
        stages = flatten(params).get("stages", "")
        command = [str(reference_program()), str(case), json.dumps(fields), stages, str(outputs)]
        done = subprocess.run(command, capture_output=True, errors="replace")
        if done.returncode == _BAD_INPUT:
            raise ValueError(done.stderr.strip().removeprefix(f"{case}: "))
        if done.returncode != 0:
            raise RuntimeError(f"the reference ended with code {done.returncode}: {done.stderr.strip()}")
        return read_tensors(outputs)
