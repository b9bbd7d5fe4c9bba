"""A backend that states its limits is sent nothing past them, and is tried at them."""

from pathlib import Path

import pytest
from sample_kernels import layer

import moecheck

BACKEND = f"python:{Path(__file__)}"


@moecheck.backend(limits={"tokens": 40, "experts": 6}, repeated_slots=False, empty_slots=False)
def limited(tensors, params):
    ids = tensors["topk_ids"]
    assert len(ids) <= 40 and params["experts"] <= 6
    assert ((ids >= 0) & (ids < params["experts"])).all()
    assert all(len(set(row)) == len(row) for row in ids.tolist())
    return layer(tensors, params)


@moecheck.backend(limits={"token": 40})
def misspelt(tensors, params):
    return layer(tensors, params)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("tokens=41", "tokens must be at most 40"),
        ("load=repeated", "names an expert twice"),
        ("load=no_expert", "no slot without an expert"),
    ],
)
def test_a_case_past_a_limit_is_unsupported(moecheck_cli, keys, reason):
    (result,) = moecheck_cli("check", f"{BACKEND}:limited", f"bf16 experts=4 {keys}").results
    assert result["status"] == "unsupported" and reason in result["message"]


def test_a_suite_and_its_properties_stop_at_the_limits(moecheck_cli, tmp_path):
    suite = tmp_path / "suite.json"
    suite.write_text('{"format": 1, "cases": ["bf16 experts=64 tokens=500", "bf16 experts=4 tokens=30"]}')
    large, small = moecheck_cli("check", f"{BACKEND}:limited", "--suite", str(suite)).results
    assert large["status"] == small["status"] == "pass"
    assert "experts=6 " in large["case"] and "tokens=40 " in large["case"]
    assert "larger-batch" in small["checks"]


def test_a_misspelt_limit_is_named(moecheck_cli):
    run = moecheck_cli("check", f"{BACKEND}:misspelt", "bf16")
    assert run.code != 0 and "'token'" in run.text and "tokens" in run.text
