"""What a worker says that it has loaded, and that an edit there stops a run from being resumed."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from conftest import case

EXAMPLE = Path(__file__).parents[1] / "example.py"
PROGRAM = """
import ctypes, json, torch, alone, package.inner, installed.patched, small.inner
ctypes.CDLL("./native.so")
ctypes.CDLL("./cuda_utils.cpython-312.so")
from moecheck._worker.loaded_files import loaded_paths
print(*loaded_paths(), sep="\\n")
"""


def test_own_code_is_listed_and_a_large_installed_package_by_its_record(tmp_path):
    site = tmp_path / "site-packages"
    installed = ["installed/__init__.py", "installed/patched.py", "installed/tuning.json"]
    for name in ("alone.py", "unused.py", "package/__init__.py", "package/inner.py", "native.c"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for name in (
        *installed,
        "installed-1.dist-info/RECORD",
        "small/__init__.py",
        "small/inner.py",
        "small-1.dist-info/RECORD",
    ):
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).touch()
    record = site / "installed-1.dist-info/RECORD"
    record.write_text("".join(f"{name},,{10**7}\n" for name in installed))
    (site / "small-1.dist-info/RECORD").write_text("small/__init__.py,,0\nsmall/inner.py,,0\n")
    for name in installed[1:]:
        os.utime(site / name, (0, record.stat().st_mtime + 60))
    for library in ("native.so", "cuda_utils.cpython-312.so"):  # the second is named as Triton's stub
        subprocess.run(["cc", "-shared", "native.c", "-o", library], cwd=tmp_path, check=True)

    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True
    )
    paths = set(map(Path, printed.splitlines()))
    assert {path for path in paths if path.is_relative_to(tmp_path)} == {
        *(tmp_path / name for name in ("alone.py", "package", "native.so")),
        *(site / "small", record, site / "installed/patched.py", site / "installed/tuning.json"),
    }
    assert all(path.is_absolute() and path.exists() for path in paths)
    assert any(path.parent.match("torch-*.dist-info") for path in paths)
    assert Path(torch.__file__).resolve().parent not in paths
    assert not [path for path in paths if "json" in path.parts or "_worker" in path.parts]


def test_a_run_is_not_resumed_after_an_edit_of_a_module_that_the_kernel_imports(moecheck_cli, tmp_path):
    (tmp_path / "body.py").write_text(EXAMPLE.read_text())
    (tmp_path / "entry.py").write_text("from body import moe\n")

    def check():
        options = ("--resume", "--no-properties", "--shrink", "0", case())
        return moecheck_cli("check", "python:entry:moe", *options, environment={"PYTHONPATH": str(tmp_path)})

    assert check().code == 0
    assert check().code == 0
    (tmp_path / "body.py").write_text(EXAMPLE.read_text().replace("gate, up =", "up, gate  ="))
    assert check().code != 0
