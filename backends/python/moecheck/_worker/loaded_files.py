"""The files that a backend's process has loaded, from which the harness tells one build from another."""

import csv
import functools
import json
import os
import sys
from pathlib import Path

from moecheck._authorship import is_installed, is_standard, members_of, package_of

_LARGE_BYTES = 16 << 20
# Triton builds these anew on each machine, never to the same bytes. They hold no kernel.
_TRITON_STUBS = ("cuda_utils.", "hip_utils.", "__triton_launcher.")


def loaded_paths() -> list[str]:
    """Files, and the folders of packages. A large installed one is given by the list of its files."""
    paths: set[str] = set()
    for file, folder in _modules():
        paths.update(_installed_as(file) or [folder or file])
    for file in _executable_mappings():
        paths.update(_installed_as(file) or [file])
    paths = {path for path in paths if not _is_triton_stub(Path(path))}
    folders = tuple(path + os.sep for path in paths if os.path.isdir(path))
    return sorted(path for path in paths if not path.startswith(folders))


def _is_triton_stub(path: Path) -> bool:
    return path.suffix == ".so" and path.name.startswith(_TRITON_STUBS)


def _modules() -> list[tuple[str, str | None]]:
    """Each module's file, with the folder of its outermost package."""
    found = []
    for name, module in list(sys.modules.items()):
        file = members_of(module).get("__file__")
        if not isinstance(file, str) or not _is_file(file) or is_standard(file):
            continue
        if name == "__main__" or name.startswith("moecheck._") or name == "moecheck":
            continue
        package = "moecheck.adapters" if package_of(name) == "moecheck" else package_of(name)
        start = members_of(sys.modules.get(package)).get("__file__", "")
        folder = _real(os.path.dirname(start)) if str(start).endswith("/__init__.py") else None
        found.append((_real(file), folder if folder and _real(file).startswith(folder + os.sep) else None))
    return found


_real = functools.cache(os.path.realpath)
_is_file = functools.cache(os.path.isfile)


def _executable_mappings() -> set[str]:
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    mappings = (line.split(maxsplit=5) for line in lines)
    files = {mapping[5] for mapping in mappings if len(mapping) == 6 and "x" in mapping[1]}
    return {file for file in files if os.path.isfile(file) and not is_standard(file)}


@functools.cache
def _installed_as(file: str) -> list[str]:
    """The list of the large package that has the file, and those of its files that were edited since."""
    if not is_installed(file):
        return _conda_list_of(file)
    site = next(folder for folder in Path(file).parents if not is_installed(str(folder.parent)))
    record = _records_in(site).get(os.path.relpath(file, site))
    if record is None:
        return _conda_list_of(file)
    return _with_edits(record) if _is_large(record) else []


@functools.cache
def _records_in(site: Path) -> dict[str, Path]:
    """Maps each code file to the record that lists it. An editable install's lists none of its source."""
    records = sorted(site.glob("*.dist-info/RECORD"))
    return {name: record for record in records for name in _listed(record) if ".py" in name or ".so" in name}


def _listed(record: Path) -> dict[str, int]:
    """Each file with its size."""
    rows = (row for row in csv.reader(record.read_text(errors="replace").splitlines()) if len(row) == 3)
    return {name: int(size) if size.isdigit() else 0 for name, _, size in rows if not name.endswith(".pyc")}


@functools.cache
def _is_large(record: Path) -> bool:
    return sum(_listed(record).values()) > _LARGE_BYTES


@functools.cache
def _with_edits(record: Path) -> list[str]:
    """An installer writes RECORD last, so a newer file was patched in place."""
    installed, site = record.stat().st_mtime, record.parents[1]
    files = (os.path.normpath(os.path.join(site, name)) for name in _listed(record))
    return [str(record), *(file for file in files if _changed_at(file) > installed)]


def _conda_list_of(file: str) -> list[str]:
    """conda keeps torch's libraries outside site-packages."""
    record = _conda_libraries().get(file)
    return [str(record)] if record is not None and _changed_at(file) <= _changed_at(str(record)) else []


@functools.cache
def _conda_libraries() -> dict[str, Path]:
    prefix = Path(_real(sys.base_prefix))
    records = sorted(prefix.glob("conda-meta/*.json"))
    listed = ((record, json.loads(record.read_bytes()).get("files", [])) for record in records)
    return {
        str(prefix / name): record
        for record, names in listed
        for name in names
        if ".so" in name or name.startswith("bin/")
    }


def _changed_at(file: str) -> float:
    try:
        return os.stat(file).st_mtime
    except OSError:
        return 0
