"""Turns a suite into parametrized tests. docs/python.md has an example."""

import functools
import json
import subprocess
import tempfile
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import pytest

from moecheck._commands import Results, ended
from moecheck._declaration import Kernel
from moecheck._flags import flags_for
from moecheck._program import program
from moecheck._pytest_report import SessionReport

_UNCHECKED = ("unsupported", "skipped")
_RUNS = pytest.StashKey[list[dict[str, Any]]]()


@dataclass(frozen=True)
class SuiteCase:
    """One case of a suite, or a sequence of cases that must run in turn."""

    group: dict[str, Any]
    out: Path
    runs: list[dict[str, Any]] = field(repr=False)

    @property
    def lines(self) -> list[str]:
        return list(self.group["cases"])

    def check(self, kernel: Kernel | str, **options: Any) -> Results:
        """Runs moecheck.check on this case, and skips the test if the kernel does not take it."""
        __tracebackhide__ = True
        out = self.out / str(len(self.runs))
        out.mkdir(parents=True, exist_ok=True)
        (out / "case.json").write_text(json.dumps({"format": 1, "name": "pytest", "groups": [self.group]}))
        # Each test would send the probes again. As a shard, it leaves the rules across cases to the report.
        fixed = {"suite": out / "case.json", "out": out, "shard": "0/1"}
        with ended("check", kernel, (), {"no_identify": True, **options, **fixed}) as ending:
            stored = ending.stored()
            results: Results = stored["results"]
            if results:
                self.runs.append(stored)
            if (
                results
                and all(result["status"] in _UNCHECKED for result in results)
                and not stored["run"].get("unmet")
            ):
                pytest.skip(f"{results[0]['status']}: {results[0].get('message', '')}")
            # An empty batch passes, though it proves nothing.
            if results and all(result["status"] == "pass" and not result.get("rows") for result in results):
                return results
            return ending.checked_results()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--moecheck-out", metavar="FOLDER", help="keep moecheck's report and failure files there"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "moecheck(*cases, **options): the cases that the fixture moe_case runs through"
    )
    if not hasattr(config, "workerinput"):  # xdist's workers send their results with their reports
        config.pluginmanager.register(SessionReport(_kept_folder(config)))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "moe_case" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("moecheck")
    words = [*flags_for(marker.kwargs, Path()), "--", *marker.args] if marker else []
    groups = _groups_to_run(tuple(words))
    metafunc.parametrize("moe_case", groups, indirect=True, ids=map(_test_id, groups))


@pytest.fixture
def moe_case(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> SuiteCase:
    kept = _kept_folder(request.config)
    parent = kept / "cases" if kept else tmp_path_factory.getbasetemp() / "moecheck"
    parent.mkdir(parents=True, exist_ok=True)
    return SuiteCase(
        request.param, Path(tempfile.mkdtemp(dir=parent)), request.node.stash.setdefault(_RUNS, [])
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if call.when == "call" and item.stash.get(_RUNS, None) and isinstance(item, pytest.Function):
        own_id = _test_id(cast(dict[str, Any], item.callspec.params["moe_case"]))
        variant = item.callspec.id.replace(own_id, "").strip("-")
        test = item.nodeid.partition("[")[0] + (f"[{variant}]" if variant else "")
        report.moecheck = {"test": test, "runs": item.stash[_RUNS]}


def _kept_folder(config: pytest.Config) -> Path | None:
    folder = config.getoption("moecheck_out")
    return config.invocation_params.dir / folder if folder else None


@functools.cache
def _groups_to_run(words: tuple[str, ...]) -> list[dict[str, Any]]:
    done = subprocess.run([program(), "check", "--list-suite", *words], capture_output=True, text=True)
    if done.returncode != 0:
        raise pytest.UsageError(done.stderr.strip() or f"no case is chosen by {' '.join(words)}")
    groups = []
    for group in json.loads(done.stdout)["groups"]:
        groups += (
            [group] if group.get("sequence") else [{**group, "cases": [line]} for line in group["cases"]]
        )
    return groups


def _test_id(group: dict[str, Any]) -> str:
    """Names the test without spaces, so that -k and the shell take it."""
    words = [word for word in group["cases"][0].split() if word not in ("data=dense", "seed=0", "v=1")]
    return "-".join([group["name"], *words]).replace("=", ":")
