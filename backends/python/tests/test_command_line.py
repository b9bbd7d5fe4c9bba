"""What makes the command pleasant in a terminal."""

import json
import os
import pty
import shlex
import subprocess

from conftest import case

from moecheck._program import program

FLAWED = program().parent / "tests/plugins/flawed.so"


def printed(*words):
    return subprocess.check_output([program(), *words], text=True)


def test_listing_runs_nothing_and_gives_a_suite_of_the_same_cases(tmp_path):
    chosen = ["--suite", "smoke", "--scheme", "int8"]
    lines = printed("check", *chosen, "--list", "--out", tmp_path / "run")
    assert "int8" in lines and not (tmp_path / "run").exists()
    (tmp_path / "suite.json").write_text(printed("check", *chosen, "--list-suite"))
    assert printed("check", "--suite", tmp_path / "suite.json", "--list") == lines
    assert any(group.get("sequence") for group in json.loads((tmp_path / "suite.json").read_text())["groups"])


def test_a_run_stops_at_its_first_failure_and_resumes(moecheck_cli):
    words = ["check", str(FLAWED), "--tactic", "gain", "--shrink", "0", case(), "--tokens", "1,2,3"]
    stopped = moecheck_cli(*words, "-x")
    assert (stopped.code, stopped.column("status"), stopped.about["complete"]) == (1, ["fail"], False)
    assert moecheck_cli(*words, "--resume").column("status") == ["fail"] * 3


def test_colour_is_for_terminals_and_tables_have_no_empty_rows():
    words = ["check", "--backend", "cpu", "--no-properties", case(), "op=layout int8 layout=aiter"]

    def in_terminal(**variables):
        ours, theirs = pty.openpty()
        subprocess.run([program(), *words], stdout=theirs, env={**os.environ, "TERM": "xterm", **variables})
        text = os.read(ours, 1 << 16).decode()
        os.close(ours)
        os.close(theirs)
        return text

    assert "\x1b[32mpass\x1b[0m" in in_terminal(NO_COLOR="")
    assert "\x1b" not in in_terminal(NO_COLOR="1")
    piped = subprocess.run([program(), *words], capture_output=True, text=True).stdout
    assert "\x1b" not in piped
    assert [line.split() for line in piped.split("\n\n")[1].splitlines()] == [
        ["backend", "scheme", "bounded"],
        ["cpu", "bf16", "1"],
    ]


def test_bash_completes_commands_options_and_values():
    def offered(line):
        script = f"""source <({shlex.quote(str(program()))} completion bash)
            COMP_WORDS=(moecheck {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _moecheck {shlex.quote(str(program()))}; echo "${{COMPREPLY[@]}}" """
        return subprocess.check_output(["bash", "-c", script], text=True).split()

    assert offered("nigh") == ["nightly"]
    assert offered("check --sch") == ["--scheme"]
    assert offered("check --scheme bf16,int4_a") == ["bf16,int4_a16", "bf16,int4_a8"]
    assert "cpu" in offered("bench --backend ''")


def test_the_examples_in_each_help_use_its_own_options():
    for command in set(printed("__complete", "").split()) - {"confirm"}:
        usage, _, examples = printed(command, "--help").partition("Examples:")
        assert f"moecheck {command} " in examples
        for line in examples.strip().splitlines():
            assert all(word in usage for word in shlex.split(line) if word.startswith("-")), line
