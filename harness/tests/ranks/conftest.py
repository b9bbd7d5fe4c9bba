"""These tests start MPI, torchrun and Slurm jobs. ci/mpi-test runs them in a private network."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from finished_run import finished_run

ROOT = Path(__file__).parents[3]
PROGRAM = ROOT / "build/moecheck"
SMALL = "bf16 experts=8 top_k=2 hidden=64 intermediate=32 tokens=16"
PATIENCE = 600  # seconds


def start(*arguments, launcher=(), environment=None):
    return subprocess.Popen(
        [*launcher, PROGRAM, *arguments, "--threads", "1", "--out", "out"],
        env={**os.environ, "MOECHECK_PYTHON": sys.executable, **(environment or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        text, _ = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    print(text)
    return finished_run(process.returncode, text, Path("out"))


def moecheck(*arguments, **options):
    return finish(start(*arguments, **options))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
