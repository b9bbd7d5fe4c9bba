"""These tests start MPI, torchrun and Slurm jobs. ci/mpi-test runs them in a private network."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PROGRAM = ROOT / "build/moecheck"
SMALL = "bf16 experts=8 top_k=2 hidden=64 intermediate=32 tokens=16"
PATIENCE = 600  # seconds


@dataclass
class Run:
    code: int
    text: str
    results: list
    about: dict

    def column(self, key, tactic=None):
        return [result.get(key) for result in self.results if tactic in (None, result["tactic"])]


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
    path = Path("out/results.json")
    stored = json.loads(path.read_text()) if path.exists() else {}
    return Run(process.returncode, text, stored.get("results", []), stored.get("run", {}))


def moecheck(*arguments, **options):
    return finish(start(*arguments, **options))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
