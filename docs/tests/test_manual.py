"""The manual, used as a newcomer would: from an empty folder, with moecheck installed.

A page's `sh` blocks run in order, in one shell. A command that should fail ends in `# exits N`. A block
with a file's name after its language is saved under that name first. `console` blocks need a GPU, a
library, a checkout, a cluster or many minutes, so only their options are checked.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from moecheck._program import program

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*) ?(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page, *languages):
    return [text for language, _, text in BLOCK.findall(page.read_text()) if language in languages]


def prose(page):
    return BLOCK.sub("", page.read_text())


def script(page):
    lines = []
    for language, file, text in BLOCK.findall(page.read_text()):
        if file:
            lines.append(f"cat >{file} <<'END OF FILE'\n{text}END OF FILE")
        elif language == "sh":
            expecting = r"status=0; \1 || status=$?; test $status = \2"
            lines.append(
                re.sub(r"^(.*?) +# exits (\d)\b.*$", expecting, text.replace("\\\n", ""), flags=re.M)
            )
    return "\n".join(lines)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run(
        ["cmake", "--install", program().parent, "--prefix", folder], check=True, capture_output=True
    )
    return folder


@each([page for page in PAGES if blocks(page, "sh")])
def test_commands_run(page, prefix, tmp_path):
    environment = os.environ | {
        "PREFIX": str(prefix),
        "PATH": f"{prefix}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{prefix}/lib/moecheck/python",
        "OMP_WAIT_POLICY": "passive",
    }
    done = subprocess.run(
        ["bash", "-euxo", "pipefail", "-c", script(page)],
        cwd=tmp_path,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-4000:]


@functools.cache
def options_of(command):
    usage = subprocess.run([program(), command, "--help"], capture_output=True, text=True, check=True).stdout
    assert f"moecheck {command}" in usage, f"there is no command {command}"
    return set(re.findall(r"--[\w-]+", usage))


@each([page for page in PAGES if blocks(page, "console")])
def test_options_exist(page):
    for text in blocks(page, "console"):
        for command, rest in re.findall(
            r"(?<!ci/build )\bmoecheck ([a-z]+)([^\n#|;&]*)", text.replace("\\\n", "")
        ):
            unquoted = re.sub("'[^']*'", "", rest)
            assert set(re.findall(r"(?<= )--[\w-]+", unquoted)) <= options_of(command), command + rest


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        if "://" not in path:
            yield (page.parent / path).resolve() if path else page.resolve(), anchor


@each(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in links(PAGES[0])}
