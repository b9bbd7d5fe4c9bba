"""moecheck away from its checkout. The pip tests compile everything, so they run only with --packaging."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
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
    metadata = next(venv.glob("lib/*/site-packages/moecheck-*.dist-info"))
    assert "License-Expression: Apache-2.0" in (metadata / "METADATA").read_text()
    assert "\nmoecheck.pytest_plugin = moecheck.pytest_plugin" in (metadata / "entry_points.txt").read_text()
    assert {"LICENSE", "NOTICE", "chart.js"} <= {path.name for path in (metadata / "licenses").iterdir()}
    include = run(venv / "bin" / "python", "-c", "import moecheck; print(moecheck.include_dir())")
    check_every_kind_of_backend(venv / "bin" / "moecheck", include.strip(), tmp_path)


HEADER = b"int answer();\n"


def pack(archive, files):
    """Writes `files` as their makers would: compressed, under one top folder."""
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:gz") as tar:
        for name, contents in files.items():
            member = tarfile.TarInfo(f"tiny-1.0/{name}")
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))


@pytest.fixture
def configure(tmp_path):
    """Configures a project that needs one library, whose makers keep it in makers/tiny.tar.gz."""
    listing = f"{hashlib.sha256(HEADER).hexdigest()}  include/tiny.h\n"
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(user LANGUAGES NONE)
        set(CMAKE_INSTALL_DOCDIR doc)
        include("{SOURCE}/cmake/Download.cmake")
        moecheck_download(tiny 1.0 DEBIAN libtiny-dev URL "file://{tmp_path}/makers/tiny.tar.gz"
          FILES include/*.h LICENSES COPYING SHA256 {hashlib.sha256(listing.encode()).hexdigest()})
    """)

    def configured(*options):
        command = ["cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build", *options]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, " ".join(done.stderr.split())

    return configured


def downloaded(folder):
    libraries = folder / "build" / "libraries"
    return sorted(str(path.relative_to(libraries)) for path in libraries.rglob("*") if path.is_file())


def test_a_download_keeps_only_the_pinned_files_and_happens_once(configure, tmp_path):
    archive = tmp_path / "makers" / "tiny.tar.gz"
    pack(archive, {"include/tiny.h": HEADER, "include/vector": b"#error", "COPYING": b"terms"})
    assert configure() == (0, "")
    assert downloaded(tmp_path) == ["tiny-1.0/COPYING", "tiny-1.0/include/tiny.h"]
    archive.unlink()
    assert configure() == (0, "")
    run("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "prefix")
    assert (tmp_path / "prefix/doc/tiny/COPYING").read_text() == "terms"


@pytest.mark.parametrize("mirror", ["{}/mirror", "file://{}/mirror", "mirror"])
def test_a_mirror_stands_in_for_the_makers(configure, tmp_path, mirror):
    pack(tmp_path / "mirror" / "tiny-1.0.tar", {"include/tiny.h": HEADER, "COPYING": b"terms"})
    assert configure(f"-DMOECHECK_MIRROR={mirror.format(tmp_path)}") == (0, "")
    assert "tiny-1.0/include/tiny.h" in downloaded(tmp_path)


@pytest.mark.parametrize(
    ("files", "options", "reason"),
    [
        ({"include/tiny.h": b"int other();\n"}, [], "its files have the digest"),
        ({"include/tiny.h": HEADER, "include/stdio.h": b""}, [], "its files have the digest"),
        (None, [], "the download failed"),
        ({"include/tiny.h": HEADER}, ["-DMOECHECK_MIRROR=empty"], "it is missing, or is no archive"),
        ({"include/tiny.h": HEADER}, ["-DMOECHECK_DOWNLOAD=none"], "MOECHECK_DOWNLOAD is none"),
    ],
    ids=["changed", "added", "unreachable", "not-mirrored", "forbidden"],
)
def test_a_library_that_cannot_be_had_names_its_package(configure, tmp_path, files, options, reason):
    if files:
        pack(tmp_path / "makers" / "tiny.tar.gz", {**files, "COPYING": b"terms"})
    code, errors = configure(*options)
    assert code == 1
    assert reason in errors
    assert "libtiny-dev" in errors
    assert downloaded(tmp_path) == []


def test_every_library_has_its_notice_its_package_and_its_mirror():
    pattern = r"moecheck_download\((\S+) (\S+) DEBIAN (\S+)"
    libraries = re.findall(pattern, (SOURCE / "cmake/Libraries.cmake").read_text())
    noticed = re.findall(r"^(\S+)  +\S", (SOURCE / "NOTICE").read_text(), re.MULTILINE)
    assert set(noticed) == {name for name, _, _ in libraries} | {"gcc", "cuda"}
    assert {package for _, _, package in libraries} <= set((SOURCE / "ci/common.sh").read_text().split())
    mirrored = re.findall(r"[\[=]([a-z][\w.-]*-[\w.]+)(?:\]=|\n)", (SOURCE / "ci/mirror").read_text())
    assert set(mirrored) == {f"{name}-{version}" for name, version, _ in libraries}
