"""Joins the results of a pytest session into one run."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import pytest

from moecheck._program import program


class SessionReport:
    def __init__(self, kept: Path | None) -> None:
        self._kept = kept
        self._runs: list[tuple[str, str, dict[str, Any]]] = []  # with the test, and its case's id
        self._text = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if sent := getattr(report, "moecheck", None):
            self._runs += [(sent["test"], report.nodeid, run) for run in sent["runs"]]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._runs:
            return
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "results.json").write_text(json.dumps(self._joined()))
            out = ["--out", str(self._kept)] if self._kept else []
            done = subprocess.run(
                [program(), "merge", scratch, *out],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        self._text = done.stdout
        # A test that fails by itself may be expected to. What only the whole shows is not.
        failed_alone = any("failure" in result for _, _, run in self._runs for result in run["results"])
        if done.returncode != 0 and not failed_alone and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._text:
            terminalreporter.section("moecheck")
            terminalreporter.write(self._text)

    def _joined(self) -> dict[str, Any]:
        """Each test is a backend, since two may check kernels of one name. Each must check something."""
        backends: dict[str, Any] = {}
        devices: dict[str, Any] = {}
        results: list[dict[str, Any]] = []
        for test, _, stored in sorted(self._runs, key=lambda entry: entry[:2]):
            backends.setdefault(test, {**stored["run"]["backends"][0], "name": test})
            devices |= {device["name"]: device for device in stored["run"]["devices"]}
            for result in stored["results"]:
                results.append({**result, "backend": test, "order": len(results), "answers": [test]})
        first = self._runs[0][2]
        header = {
            key: value for key, value in first["run"].items() if key not in ("unmet", "shortfalls", "groups")
        }
        header |= {
            "request": ["pytest"],
            "named": list(backends),
            "backends": list(backends.values()),
            "devices": list(devices.values()),
        }
        return {**first, "run": header, "results": results}
