"""moecheck's commands, from Python. Each option is a flag of the command."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moecheck._declaration import Kernel, kernel_name
from moecheck._flags import flags_for
from moecheck._identity.naming import backend_spec, importable_name
from moecheck._program import program

Case = str | os.PathLike[str]
Results = list[dict[str, Any]]

_BAD_INPUT = 2
_NO_LIMIT_SECONDS = 1e6  # a debugger may hold a call for as long as it likes


class CheckFailed(AssertionError):  # noqa: N818
    """A case failed, or none was checked. The message is moecheck's report."""

    def __init__(self, report: str, results: Results | None = None) -> None:
        super().__init__(report)
        self.results = results or []


@dataclass(frozen=True)
class Ending:
    """How a command ended."""

    code: int
    report: str
    out: Path

    def stored(self) -> dict[str, Any]:
        """Returns the contents of results.json, if there is one."""
        file = self.out / "results.json"
        stored: dict[str, Any] = json.loads(file.read_bytes()) if file.exists() else {"results": []}
        return stored

    def checked_results(self) -> Results:
        __tracebackhide__ = True  # pytest shows the caller's line
        results: Results = self.stored()["results"]
        if self.code != 0:
            raise CheckFailed(f"moecheck exited with code {self.code}\n{self.report}", results)
        return results


def check(kernel: Kernel | str, *cases: Case, **options: Any) -> Results:
    """Runs `moecheck check` on a kernel, and returns the results as results.json has them.

    `kernel` is any callable, which runs in this process, or anything that --backend takes. Each option is a
    flag: scheme="bf16", tokens=[1, 16], out="moecheck-out", profile={"combine": "f32"}, set={"load": "zipf"}.
    With isolate=True, timeout or ranks, a new process imports the kernel and runs it.
    Raises CheckFailed if a case failed or none was checked, and ValueError on a bad case or option.
    """
    __tracebackhide__ = True
    with ended("check", kernel, cases, options) as ending:
        return ending.checked_results()


def fuzz(kernel: Kernel | str, **options: Any) -> Results:
    """Runs `moecheck fuzz`, as in fuzz(kernel, seconds=30). It returns and raises as `check` does."""
    __tracebackhide__ = True
    with ended("fuzz", kernel, (), options) as ending:
        return ending.checked_results()


def bench(kernel: Kernel | str, *cases: Case, **options: Any) -> Results:
    """Runs `moecheck bench`, and returns and raises as `check` does.

    Each result also has its time in `median_us`, and the least time that the roofline allows in `floor_us`.
    """
    __tracebackhide__ = True
    with ended("bench", kernel, cases, options) as ending:
        return ending.checked_results()


def identify(kernel: Kernel | str, *cases: Case, **options: Any) -> dict[str, dict[str, Any]]:
    """Runs `moecheck identify`, and returns the profiles that give the kernel's bits.

    Their keys are the names of their files. It raises as `check` does.
    """
    __tracebackhide__ = True
    before = _files_in(options.get("out"))
    with ended("identify", kernel, cases, options) as ending:
        if ending.code != 0:
            raise CheckFailed(f"moecheck exited with code {ending.code}\n{ending.report}")
        written = sorted(file for file, _ in _files_in(ending.out) - before)
        return {file.stem: json.loads(file.read_bytes()) for file in written}


@contextlib.contextmanager
def ended(
    command: str, kernel: Kernel | str, cases: Sequence[Case], options: Mapping[str, Any]
) -> Iterator[Ending]:
    """Runs a command. Without the option `out`, its files last as long as the block."""
    if getattr(sys.modules["__main__"], "IS_MOECHECK_WORKER", False):
        # Each worker would start another, until memory ran out.
        raise RuntimeError(
            f"moecheck.{command} was called in a worker, which imports the kernel's module: "
            'call it in a test, or under `if __name__ == "__main__":`'
        )
    flags = dict(options)
    kept = flags.pop("out", None)
    # Only another process can be stopped in the middle of a call.
    isolates = (
        flags.pop("isolate", False) or flags.get("timeout") is not None or flags.get("ranks") is not None
    )
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile(dir=scratch) as output:
        out = Path(kept or Path(scratch, "out"))
        environment = {"MOECHECK_PYTHON": sys.executable, **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        words = [str(program()), command, "--out", str(out), *flags_for(flags, out)]
        named = ["--", *(os.fspath(case) for case in cases)] if cases else []
        advice = ""
        if isinstance(kernel, str) or isolates:
            spec, variables = (kernel, {}) if isinstance(kernel, str) else backend_spec(kernel, Path(scratch))
            words += ["--backend", spec, *named]
            code = subprocess.call(words, env=environment | variables, stdout=output, stderr=output)
        else:
            from moecheck._caller import run_with_kernel

            importable = importable_name(kernel)
            source, name = importable or ("CALLER", kernel_name(kernel))
            words += ["--backend", f"python:{source}:{name}", "--timeout", str(_NO_LIMIT_SECONDS), *named]
            code = run_with_kernel(words, environment, output, kernel, Path(scratch))
            if importable is None:
                advice = (
                    "\nNo command can import this kernel: replay with moecheck.check(kernel, FILE_OR_CASE)."
                )
        output.seek(0)
        report = output.read().decode(errors="replace")
        if code == _BAD_INPUT:
            raise ValueError(report.strip())
        if any(out.glob("failures/*")):
            report += advice + ("" if kept else "\nPass out=FOLDER to keep the files named above.")
        yield Ending(code, report, out)


def _files_in(folder: Case | None) -> set[tuple[Path, int]]:
    return {(file, file.stat().st_mtime_ns) for file in Path(folder).glob("*.json")} if folder else set()
