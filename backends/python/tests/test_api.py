import functools
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sample_kernels
import torch
from conftest import case

import moecheck
from moecheck.tensors import typed


def small_layer():
    generator = torch.Generator().manual_seed(0)
    shapes = {"x": (3, 32), "w13": (2, 32, 32), "w2": (2, 32, 16)}
    tensors = {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}
    return tensors | {"topk_ids": torch.tensor([[0], [1], [1]]), "topk_weights": torch.ones(3, 1)}


def test_the_public_names():
    manual = (Path(__file__).parents[3] / "docs/python.md").read_text()
    listed = re.findall(r"`(\w+)`", manual.split("| `moecheck` |")[1].splitlines()[0])
    assert sorted(listed) == sorted(moecheck.__all__)
    assert moecheck.tensors.__all__ == ["dequantized", "formats_of", "typed"]
    modules = [module.name for module in pkgutil.iter_modules(moecheck.__path__)]
    assert [name for name in modules if not name.startswith("_")] == ["adapters", "pytest_plugin", "tensors"]


def test_check_returns_the_results():
    results = moecheck.check(sample_kernels.layer, case(), tokens=[1, 7])
    assert [result["status"] for result in results] == ["pass", "pass"]


def test_check_raises_with_the_diagnosis(tmp_path):
    with pytest.raises(moecheck.CheckFailed, match="replay") as caught:
        moecheck.check(sample_kernels.doubled, case(), out=tmp_path / "out")
    assert caught.value.results[0]["status"] == "fail"
    assert list((tmp_path / "out" / "failures").iterdir())


def test_a_kernel_that_was_replaced_at_run_time_does_not_pass_as_the_original(monkeypatch):
    @functools.wraps(sample_kernels.layer)
    def wrong(tensors, params):
        return torch.zeros_like(tensors["x"])

    monkeypatch.setattr(sample_kernels, "layer", wrong)
    with pytest.raises(moecheck.CheckFailed, match="gives another 'layer'"):
        moecheck.check(sample_kernels.layer, case(), isolate=True)


FACTORY = """
import functools, sample_kernels

def scaled(tensors, params, gain):
    return sample_kernels.layer(tensors, params) * gain

def make(gain):
    calls = 0
    def kernel(tensors, params):
        nonlocal calls
        calls += 1
        return scaled(tensors, params, gain)
    return kernel

closure = make(1)
partial = functools.partial(scaled, gain=1)
"""


def test_another_product_of_a_kernels_factory_does_not_pass_as_the_first(tmp_path, monkeypatch):
    (tmp_path / "kernel_factory.py").write_text(FACTORY)
    monkeypatch.syspath_prepend(tmp_path)
    factory = importlib.import_module("kernel_factory")
    factory.closure(small_layer(), {"scheme": "bf16", "experts": 2, "intermediate": 16})
    assert [result["status"] for result in moecheck.check(factory.closure, case(), isolate=True)] == ["pass"]
    for name, other in {
        "closure": factory.make(2),
        "partial": functools.partial(factory.scaled, gain=2),
    }.items():
        monkeypatch.setattr(factory, name, other)
        with pytest.raises(moecheck.CheckFailed, match=f"gives another '{name}'"):
            moecheck.check(other, case(), isolate=True)


def test_a_check_at_the_top_level_of_a_kernels_file_does_not_recur(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text("import moecheck\nmoecheck.check('cpu', 'bf17')\n")
    with pytest.raises(moecheck.CheckFailed, match="called in a worker"):
        moecheck.check(f"python:{script}:moe", case())


def test_a_profile_and_keys_may_be_dicts(tmp_path):
    keys = {"experts": 4, "top_k": 2, "hidden": 64, "intermediate": 32, "tokens": 3, "unsummed": False}
    (result,) = moecheck.check(sample_kernels.layer, "bf16", profile={"combine": "f32"}, set=keys)
    assert result["status"] == "pass" and "hidden=64" in result["case"]

    rounds = {"name": "exact", "round": ["gemm1", "act_fn", "act", "weighted", "out"]}
    with pytest.raises(moecheck.CheckFailed) as caught:
        moecheck.check(sample_kernels.the_reference, "bf16", profile=rounds, set=keys, out=tmp_path)
    (kept,) = tmp_path.glob("profile-*.json")
    assert str(kept) in caught.value.results[0]["diagnosis"]["replay"]
    with pytest.raises(ValueError, match="combin"):
        moecheck.check("cpu", "bf16", profile={"combin": "f32"})
    with pytest.raises(ValueError, match="only profile and set"):
        moecheck.check("cpu", "bf16", tokens={"a": 1})


def test_checking_nothing_is_not_a_pass():
    with pytest.raises(moecheck.CheckFailed, match="code 3"):
        moecheck.check("cpu", "op=layout layout=canonical")


def test_check_refuses_bad_requests():
    with pytest.raises(ValueError, match="unknown scheme 'bf17'"):
        moecheck.check("cpu", scheme="bf17")
    with pytest.raises(ValueError, match="top level"):
        moecheck.check(lambda tensors, params: None, isolate=True)
    with pytest.raises(TypeError, match="list of names"):
        moecheck.backend(tactics="fast")


def test_the_reference_on_tensors():
    tensors = small_layer()
    ours = sample_kernels.layer(tensors, {"scheme": "bf16", "experts": 2, "intermediate": 16})
    out = moecheck.reference(tensors, {"scheme": "bf16"})["out"]
    torch.testing.assert_close(out, ours)
    with pytest.raises(ValueError, match="must be BF16"):
        moecheck.reference(tensors | {"w2": tensors["w2"][:, 1:]}, {"scheme": "bf16"})
    with pytest.raises(ValueError, match="unknown parameter 'limt'"):
        moecheck.reference(tensors, {"scheme": "bf16", "limt": 7})
    assert moecheck.reference(tensors, {"scheme": "bf16", "stages": ["act"]})["act"].shape == (3, 1, 16)


def test_every_op_crosses_the_worker_and_back_bit_for_bit():
    ops = ["op=route", "op=quantize scheme=mxfp4", "op=gemm scheme=fp8_block", "op=activation limit=7"]
    layers = ["scheme=nvfp4 route=logits row_padding=8", "scheme=int4_a16 shared=separate"]
    results = moecheck.check(sample_kernels.the_reference, *ops, *layers)
    assert [result["status"] for result in results] == ["pass"] * 6


def test_dequantized_weights_of_every_scheme():
    schemes = [
        "fp8_tensor",
        "fp8_tensor split_scales=true",
        "fp8_channel fnuz=true",
        "fp8_block",
        "mxfp8",
    ]
    schemes += ["mxfp4", "nvfp4", "int8", "int4_a16", "int4_a16 zero_points=true"]
    results = moecheck.check(
        sample_kernels.checks_dequantized, *(f"data=lattice scheme={s}" for s in schemes)
    )
    assert [result["status"] for result in results] == ["pass"] * len(schemes)


def test_typed_views():
    tensors = {name: torch.zeros(1, dtype=torch.uint8) for name in ("w13", "w13_scale", "shared_w13")}
    params = {"scheme": "mxfp4", "shared_scheme": "fp8_block", "fnuz": True}
    dtypes = [typed(tensors, params, name).dtype for name in tensors]
    assert dtypes == [torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.float8_e4m3fnuz]


def test_the_command_does_not_import_torch():
    code = "import sys, moecheck._program as p; assert 'torch' not in sys.modules; p.main()"
    done = subprocess.run([sys.executable, "-c", code, "list", "schemes"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "mxfp4" in done.stdout
