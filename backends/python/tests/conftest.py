import os
import subprocess
import sys
from pathlib import Path

import pytest
from finished_run import finished_run

from moecheck._program import program

KERNELS = Path(__file__).with_name("sample_kernels.py")


def case(**changes):
    keys = {"scheme": "bf16", "experts": 4, "top_k": 2, "hidden": 64, "intermediate": 32, "tokens": 5}
    return " ".join(f"{key}={value}" for key, value in (keys | changes).items())


def pytest_addoption(parser):
    parser.addoption("--packaging", action="store_true", help="also build and install with pip")


def run_moecheck(out, command, backend, *arguments, environment=None):
    spec = backend if ":" in backend or "/" in backend else f"python:{KERNELS}:{backend}"
    # The worker must find its package without help.
    variables = {**os.environ, "MOECHECK_PYTHON": sys.executable, "PYTHONPATH": "", **(environment or {})}
    done = subprocess.run(
        [program(), command, "--backend", spec, "--out", out, *arguments],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return finished_run(done.returncode, done.stdout, out)


@pytest.fixture
def moecheck_cli(tmp_path):
    return lambda *arguments, **options: run_moecheck(tmp_path / "out", *arguments, **options)
