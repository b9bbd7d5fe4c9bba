"""moecheck away from its checkout. The pip tests compile everything, so they run only with --packaging."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import case

from moecheck._program import program

SOURCE = Path(__file__).parents[3]


def run(*command, cwd=None, **variables):
    environment = {**os.environ, "MOECHECK_PYTHON": sys.executable, "PYTHONPATH": "", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_every_kind_of_backend(moecheck, include, folder):
    for example in ("example/example.c", "python/example.py"):
        shutil.copy(SOURCE / "backends" / example, folder)
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-O2", "-ffp-contract=off", "-shared", "-fPIC"]
    run("cc", *flags, "-I", include, "example.c", "-o", "example.so", "-lm", cwd=folder)
    backends = [f"--backend={name}" for name in ("./example.so", "cpu", "python:example.py:moe")]
    run(moecheck, "check", *backends, "--out", "out", case(row_padding=8), cwd=folder)
    results = json.loads((folder / "out" / "results.json").read_text())["results"]
    assert [result["status"] for result in results] == ["pass"] * 3
    assert results[0]["verdict"] == "bit-exact"


def test_cmake_install(tmp_path):
    run("cmake", "--install", program().parent, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved préfix")
    assert not [path for path in prefix.rglob("*") if prefix not in path.resolve().parents]
    check_every_kind_of_backend(prefix / "bin" / "moecheck", prefix / "include", tmp_path)
    code = "import moecheck; print(moecheck.include_dir())"
    found = run(sys.executable, "-c", code, PYTHONPATH=str(prefix / "lib/moecheck/python"))
    assert found.strip() == str(prefix / "include")


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_pip_install(how, tmp_path, pytestconfig):
    if not pytestconfig.getoption("packaging"):
        pytest.skip("compiles the whole project; pass --packaging")
    checkout, venv = tmp_path / "checkout", tmp_path / "venv"
    run("git", "clone", SOURCE, checkout)
    run(sys.executable, "-m", "venv", venv)
    if how == "wheel":
        offline = ["--no-index", "--no-build-isolation"]
        run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, checkout)
        run(venv / "bin" / "pip", "install", "--no-index", *tmp_path.glob("*.whl"))
    else:
        run(venv / "bin" / "pip", "install", f"git+{checkout.as_uri()}")
    shutil.rmtree(checkout)
    include = run(venv / "bin" / "python", "-c", "import moecheck; print(moecheck.include_dir())")
    check_every_kind_of_backend(venv / "bin" / "moecheck", include.strip(), tmp_path)
