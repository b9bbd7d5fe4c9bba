from pathlib import Path

import pytest
from conftest import case

BACKEND = f"python:{Path(__file__).with_name('serving_kernels.py')}"
CASES = [
    case(latent=32, shared="separate"),
    case(latent=32, shared="separate", routed_scale=2.5, data="lattice"),
    case(latent=32, latent_norm="true", latent_bias="true", routed_scale=2.827),
    case(weight_on="act"),
    case(routed_scale=2.5, shared="separate"),
]


def test_a_kernel_gets_the_features_that_it_declares(moecheck_cli):
    run = moecheck_cli("check", f"{BACKEND}:layer", *CASES)
    assert run.column("status") == ["pass"] * len(CASES), run.text


def test_a_kernel_gets_no_other(moecheck_cli):
    run = moecheck_cli("check", f"{BACKEND}:undeclared", *CASES)
    assert run.column("status") == ["unsupported"] * len(CASES), run.text
    assert "the feature 'latent'" in run.results[0]["message"]


def test_the_latent_layer_of_transformers_passes(moecheck_cli):
    pytest.importorskip("transformers")
    layer = {"hidden": 256, "latent": 64, "activation": "relu2", "shared": "separate", "tokens": 17}
    cases = [case(**layer, data=data) for data in ("dense", "outliers", "lattice")]
    run = moecheck_cli("check", f"{BACKEND}:nemotron_h", "--no-properties", *cases)
    assert run.column("status") == ["pass"] * 3, run.text
    assert run.column("verdict") == ["bounded", "bounded", "lattice"]
