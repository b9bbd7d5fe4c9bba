"""Only the kernel's author refuses a case. The same exception from anyone else is a crash."""

import fake_device  # noqa: F401
import pytest
import torch
from conftest import case, run_moecheck

import moecheck
from moecheck._authorship import Author
from moecheck._worker.device import Device
from moecheck._worker.protocol import Refusal

LIBRARY = """
def refuse():
    raise NotImplementedError("not here")

def kernel(tensors, params):
    refuse()
"""

KERNEL = """
import torch
import installed_library, own_helper
import moecheck

library = torch.library.Library("refusing", "DEF")
library.define("never_built(Tensor x) -> Tensor")
library.define("refuses(Tensor x) -> Tensor")
library.impl("refuses", lambda x: own_helper.refuse(), "CPU")

def passes_on(x):
    try:
        torch.ops.refusing.never_built(x)
    except NotImplementedError as error:
        raise error

def translates(x):
    try:
        installed_library.refuse()
    except NotImplementedError as error:
        raise NotImplementedError(*error.args) from None

WAYS = {
    "never_built": torch.ops.refusing.never_built,
    "no_such_layout": lambda x: x.to_sparse().cumsum(0),
    "abstract_in_torch": torch.nn.Module(),
    "library": lambda x: installed_library.refuse(),
    "passes_on": passes_on,
    "helper": lambda x: own_helper.refuse(),
    "own_op": torch.ops.refusing.refuses,
    "translates": translates,
}

@moecheck.backend(tactics=list(WAYS))
def kernel(tensors, params):
    WAYS[params["tactic"]](tensors["x"])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals")
    (folder / "site-packages").mkdir()
    (folder / "site-packages/installed_library.py").write_text(LIBRARY)
    (folder / "own_helper.py").write_text(LIBRARY)
    (folder / "refusing.py").write_text(KERNEL)
    return folder


def check(folder, backend):
    environment = {"PYTHONPATH": str(folder / "site-packages")}
    return run_moecheck(folder / "out", "check", backend, "--shrink", "0", case(), environment=environment)


def test_a_not_implemented_error_of_torch_or_a_library_is_a_crash(folder):
    run = check(folder, f"python:{folder / 'refusing.py'}:kernel")
    assert {tactic: result["status"] for tactic, result in run.by_tactic().items()} == {
        **dict.fromkeys(
            ["never_built", "no_such_layout", "abstract_in_torch", "library", "passes_on"], "crash"
        ),
        **dict.fromkeys(["helper", "own_op", "translates"], "unsupported"),
    }
    assert run.code == 1
    assert "NotImplementedError: Could not run 'refusing::never_built'" in run.results[0]["message"]


def test_an_installed_kernel_may_refuse(folder):
    assert check(folder, "python:installed_library:kernel").column("status") == ["unsupported"]


def test_a_worker_goes_on_after_a_capture_only_if_the_kernel_declined_it():
    def declines():
        raise NotImplementedError("not in a graph")

    device = Device(moecheck.backend(device="hpu", transfer=torch.clone), 0)
    for work, goes_on in ((declines, True), (torch.nn.Module(), False), (torch.ones(1).item, False)):
        with pytest.raises(Refusal) as caught:
            device.capture(work, Author())
        assert ("healthy" in caught.value.fields) == goes_on


def fail_with(error):
    def transfer(tensor):
        if len(tensor) > 1:
            raise error
        return tensor

    return Device(moecheck.backend(transfer=transfer), 0)


def test_a_lack_of_memory_is_known_by_its_type_and_not_by_its_words():
    lacking = [
        (fail_with(torch.cuda.OutOfMemoryError("kein Speicher")), 2),
        (Device(moecheck.backend(), 0), 1 << 60),
    ]
    for device, size in lacking:
        with pytest.raises(Refusal) as caught:
            device.allocate(size)
        assert caught.value.status == "no_memory"
    with pytest.raises(RuntimeError, match="illegal address"):
        fail_with(RuntimeError("illegal address: a read went out of memory bounds")).allocate(2)
