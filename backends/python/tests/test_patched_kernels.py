"""moecheck.check must not pass a fresh import in place of the kernel that it was given."""

import importlib
import pickle
import sys
from unittest import mock

import pytest
import torch
from conftest import case

import moecheck

HELPERS = """
def identity(out):
    return out
"""

KERNEL = """
import dataclasses, functools
import torch
import patched_helpers, sample_kernels
import moecheck

GAIN = 1.0
BROKEN = False
OVERRIDES = {}
TABLE = torch.ones(1)
UNUSED = 1
_cache, _calls, _finish = {}, 0, None
COUNTS = {"calls": 0, "is_off": False}

@dataclasses.dataclass
class Settings:
    is_off: bool = False
    launches: int = 0
    def turn_off(self):
        self.is_off = True
    def gain(self):
        self.launches += 1
        return 0 if self.is_off else 1

SETTINGS = Settings()

def set_broken():
    global BROKEN
    BROKEN = True

def helper(out, gain=1):
    return out * gain

@functools.lru_cache
def one():
    return 1

def accept(tensors, params):
    return True

@moecheck.backend(accept=accept)
def kernel(tensors, params):
    global _calls, _finish
    from patched_late import identity
    _calls += 1
    COUNTS["calls"] += 1
    if COUNTS["is_off"]:
        return 0 * tensors["x"]
    if _finish is None:
        _finish = helper
    key = (len(tensors["x"]), params["scheme"])
    if key not in _cache:
        _cache[key] = torch.ones(1)
    gain = GAIN * OVERRIDES.get("gain", 1) * SETTINGS.gain() * one() * (not BROKEN) * TABLE * _cache[key]
    out = identity(patched_helpers.identity(sample_kernels.layer(tensors, params)))
    return _finish(out * gain.to(out.dtype))

def body(x):
    return helper(x.clone())

library = torch.library.Library("patched", "FRAGMENT")
library.define("body(Tensor x) -> Tensor")
library.impl("body", body, "CPU")

def through_an_op(tensors, params):
    return torch.ops.patched.body(sample_kernels.layer(tensors, params))
"""


def zeros(out, *_, **__):
    return torch.zeros_like(out)


@pytest.fixture
def fresh_import(tmp_path, monkeypatch):
    sources = {"patched_kernel": KERNEL, "patched_helpers": HELPERS, "patched_late": HELPERS}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def forget():
        if "patched_kernel" in sys.modules:
            sys.modules["patched_kernel"].library._destroy()
        for name in sources:
            sys.modules.pop(name, None)

    def load():
        forget()
        importlib.import_module("patched_late")
        return importlib.import_module("patched_kernel")

    yield load
    forget()


def call(kernel):
    shapes = {"x": (3, 32), "w13": (1, 32, 32), "w2": (1, 32, 16)}
    tensors = {name: torch.ones(shape).bfloat16() for name, shape in shapes.items()}
    tensors |= {"topk_ids": torch.zeros(3, 1), "topk_weights": torch.ones(3, 1)}
    return kernel(tensors, {"scheme": "bf16", "experts": 1, "intermediate": 16})


def test_a_patched_helper_is_refused_by_name(fresh_import, monkeypatch):
    module = fresh_import()
    monkeypatch.setattr(module, "helper", zeros)
    assert not call(module.kernel).any()
    with pytest.raises(moecheck.CheckFailed, match=r"helper in \S*patched_kernel.py differs"):
        moecheck.check(module.kernel, case(), isolate=True)


def test_a_kernel_that_has_filled_its_caches_is_still_checked(fresh_import, monkeypatch):
    module = fresh_import()
    assert call(module.kernel).all()
    monkeypatch.setattr(module, "UNUSED", 2)
    assert [result["status"] for result in moecheck.check(module.kernel, case(), isolate=True)] == ["pass"]


def in_this_file(tensors, params):
    from sample_kernels import layer

    assert params["op"] == "moe_layer"
    return layer(tensors, params)


def test_a_kernel_whose_assertions_pytest_rewrote_is_still_checked():
    assert [result["status"] for result in moecheck.check(in_this_file, case(), isolate=True)] == ["pass"]


PATCHES = {
    "GAIN": lambda m, patch: patch.setattr(m, "GAIN", 0.0),
    "BROKEN": lambda m, _: m.set_broken(),
    "OVERRIDES": lambda m, patch: patch.setitem(m.OVERRIDES, "gain", 0),
    "COUNTS['is_off']": lambda m, patch: patch.setitem(m.COUNTS, "is_off", True),
    "TABLE": lambda m, _: m.TABLE.zero_(),
    "SETTINGS.is_off": lambda m, _: m.SETTINGS.turn_off(),
    "gain in Settings": lambda m, patch: patch.setattr(m.Settings, "gain", lambda self: 0),
    "helper.defaults": lambda m, patch: patch.setattr(m.helper, "__defaults__", (0,)),
    "helper in": lambda m, patch: patch.setattr(m.helper, "__code__", (lambda out, _: 0 * out).__code__),
    "one in": lambda m, patch: patch.setattr(m, "one", mock.Mock(return_value=0)),
    "_finish": lambda m, patch: patch.setattr(m, "_finish", zeros),
    "patched_helpers.py": lambda m, patch: patch.setattr("patched_helpers.identity", zeros),
    "patched_late.py": lambda m, patch: patch.setattr("patched_late.identity", zeros),
    "silu in torch.nn.functional": lambda m, patch: patch.setattr(
        torch.nn.functional, "silu", torch.zeros_like
    ),
    "torch.Tensor.sum": lambda m, patch: patch.setattr(torch.Tensor, "sum", lambda t, d: 0 * t.mean(d)),
}


def difference(fresh_import, name, change):
    """As between a caller and its worker, without the seconds that a worker takes to start."""
    from moecheck._identity.comparison import first_difference
    from moecheck._identity.snapshot import snapshot_of

    module = fresh_import()
    with pytest.MonkeyPatch.context() as patch:
        change(module, patch)
        assert not call(getattr(module, name)).any()
        callers = pickle.loads(pickle.dumps(snapshot_of(getattr(module, name))))
    return first_difference(callers, snapshot_of(getattr(fresh_import(), name)))


@pytest.mark.parametrize("named", PATCHES)
def test_each_way_to_change_a_kernel_is_a_difference(fresh_import, named):
    assert named in difference(fresh_import, "kernel", PATCHES[named])


def test_the_body_of_a_custom_op_is_part_of_the_kernel(fresh_import):
    found = difference(fresh_import, "through_an_op", lambda m, patch: patch.setattr(m, "helper", zeros))
    assert "helper in" in found


def test_a_file_that_was_mended_after_its_import_does_not_pass_the_old_code(fresh_import, tmp_path):
    (tmp_path / "patched_helpers.py").write_text(HELPERS.replace("return out", "return 0 * out"))
    module = fresh_import()
    (tmp_path / "patched_helpers.py").write_text(HELPERS)
    with pytest.raises(moecheck.CheckFailed, match=r"identity in \S*patched_helpers.py differs"):
        moecheck.check(module.kernel, case(), isolate=True)
