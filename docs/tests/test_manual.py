"""The manual, used as a newcomer would: from an empty folder, with moecheck installed.

A page's `sh` blocks run in order, in one shell. A command that should fail ends in `# exits N`. A block
with a file's name after its language is saved under that name first. Each line of an `output` block must be
among what the `sh` block before it printed, but for its numbers, and `...` stands for any text. `console`
blocks need a GPU, a library, a checkout, a cluster or many minutes, so only their options are checked.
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
NUMBER = re.compile(r"0x[0-9a-f]+|\d[\d,]*(\.\d+)?")
NEXT_BLOCK = "== the next block"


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
            lines.append(f"echo '{NEXT_BLOCK}'")
            lines.append(
                re.sub(r"^(.*?) +# exits (\d)\b.*$", expecting, text.replace("\\\n", ""), flags=re.M)
            )
    return "\n".join(lines)


def shown_outputs(page):
    """For each `sh` block, the lines that the page says it prints."""
    shown = []
    for language, _, text in BLOCK.findall(page.read_text()):
        if language == "sh":
            shown.append([])
        elif language == "output":
            shown[-1] += text.splitlines()
    return shown


def outline(line):
    """Times, versions and counts differ between machines, and so does the padding of a table."""
    return " ".join(NUMBER.sub("0", line).split())


def is_printed(line, printed):
    pattern = ".*".join(map(re.escape, outline(line).split("...")))
    return any(re.fullmatch(pattern, outline(other)) for other in ["", *printed.splitlines()])


def test_only_a_printed_line_counts_as_printed():
    printed = "pass  cpu  tokens=16  (bounded to 0.4%)\n1,024 passed"
    assert is_printed("pass cpu tokens=9 (...)", printed)
    assert is_printed("7 passed", printed)
    assert not is_printed("pass cpu tokens=16 (lattice)", printed)
    assert not is_printed("pass cpu", printed)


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
    outputs = done.stdout.split(f"\n{NEXT_BLOCK}\n")[1:]
    for shown, printed in zip(shown_outputs(page), outputs, strict=True):
        assert [line for line in shown if not is_printed(line, printed)] == [], printed[-4000:]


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


@each([*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"])
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in links(PAGES[0])}


def test_the_source_names_only_pages_that_exist():
    folders = ["backends", "cases", "ci", "cmake", "confirm", "harness", "json", "reference", "reports"]
    found = subprocess.run(
        ["grep", "-rIoE", r"docs/[a-z-]+\.md", *folders], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert [place for place in found.stdout.splitlines() if not (ROOT / place.split(":")[1]).exists()] == []
