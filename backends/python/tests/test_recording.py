"""Recording and replaying, and the adapter to transformers, whose experts run on the CPU."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from layer_cases import layer

import moecheck
from moecheck._program import program

REPOSITORY = Path(__file__).parents[3]
VECTORS = Path(os.environ.get("MOECHECK_VECTORS") or REPOSITORY.parent / "shared" / "vectors")
RECORDED = REPOSITORY / "cases" / "recorded"


def load_model(name):
    transformers = pytest.importorskip("transformers")
    folder = VECTORS / "checkpoints" / name
    if not folder.is_dir():
        pytest.skip(f"there is no {folder}; MOECHECK_VECTORS names the vectors' folder")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def statuses(results):
    return [result["status"] for result in results]


def test_live_layers_replay_and_transformers_own_experts_pass(tmp_path):
    for name in ("qwen3_moe", "gpt_oss", "deepseek_v4"):
        model = load_model(name)
        tokens = torch.arange(7)[None]
        with moecheck.record(tmp_path, model, used_experts_only=name == "qwen3_moe") as recording:
            logits = model(tokens).logits
            model(tokens)
        assert len(recording.files) == 1
        assert torch.equal(model(tokens).logits, logits)
    assert statuses(moecheck.check("recorded", tmp_path)) == ["pass"] * 3
    assert statuses(moecheck.check("cpu", tmp_path)) == ["pass"] * 3
    small = "experts=8 hidden=64 intermediate=32 tokens=9"
    lines = [
        f"bf16 {small} data=lattice shared=fused ep=2 ep_rank=1",
        f"fp16 {small} activation=relu2 load=no_expert",
        f"bf16 {small} route=router",
        "bf16 experts=64 hidden=64 intermediate=32 tokens=9 routing=deepseek-v3",
    ]
    assert statuses(moecheck.check("transformers", tmp_path, *lines)) == ["pass"] * 14


def test_a_model_that_cannot_be_recorded_says_why(tmp_path):
    model = load_model("qwen3_moe")
    with pytest.raises(ValueError, match=r"these do: \[0\]"), moecheck.record(tmp_path, model, layers=[3]):
        pass
    model.model.layers[0].mlp.experts.act_fn = torch.nn.Tanh()
    with pytest.raises(ValueError, match="none of moecheck's"), moecheck.record(tmp_path, model):
        pass
    with pytest.raises(ValueError, match=r"dtype=torch\.bfloat16"), moecheck.record(tmp_path, model.float()):
        pass


def in_place_kernel(x, w13, w2, ids, weights, factor):
    gate, up = torch.einsum("tkzh,th->tkz", w13[ids].float(), x.float()).chunk(2, dim=-1)
    h = (torch.nn.functional.silu(gate) * up).bfloat16().float()
    return x.copy_(factor * torch.einsum("tkhi,tki,tk->th", w2[ids].float(), h, weights))


def describe(x, w13, w2, ids, weights, factor):
    return {"x": x, "w13": w13, "w2": w2, "topk_ids": ids, "topk_weights": weights}, {"scheme": "bf16"}


def test_a_wrapped_kernel_is_judged_from_its_file(tmp_path):
    tensors, _ = layer("bf16")
    arguments = [tensors[name] for name in ("w13", "w2", "topk_ids", "topk_weights")]
    (tmp_path / "in_place_kernel-1.safetensors").write_text("an earlier file")
    with moecheck.record(tmp_path, calls=2) as recording:
        kernel = recording.wrap(in_place_kernel, describe)
        for factor in (1, 1.1, 1):
            kernel(tensors["x"].clone(), *arguments, factor=factor)
    right, wrong = recording.files
    assert (tmp_path / "in_place_kernel-1.safetensors").read_text() == "an earlier file"
    assert torch.equal(moecheck.load(right).inputs["x"], tensors["x"])
    assert statuses(moecheck.check("recorded", right)) == ["pass"]
    with pytest.raises(moecheck.CheckFailed, match="FAIL"):
        moecheck.check("recorded", wrong)


def test_kernels_of_one_name_are_each_recorded(tmp_path):
    with moecheck.record(tmp_path) as recording:
        for kernel in (lambda tensors, _: tensors["x"] + 1, lambda tensors, _: tensors["x"] + 2):
            for _ in range(2):
                recording.wrap(kernel)({"x": torch.zeros(1)}, {})
    # Both tensors are one float32, and `out` is written last.
    assert [struct.unpack("<f", file.read_bytes()[-4:])[0] for file in recording.files] == [1, 2]


def test_recording_nothing_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="nothing was recorded"), moecheck.record(tmp_path):
        pass


def test_an_adapter_without_its_library_says_so():
    environment = {"MOECHECK_PYTHON": sys.executable, "PATH": os.environ["PATH"]}
    done = subprocess.run(
        [program(), "check", "--backend", "kunlun", "bf16"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 3
    assert "cannot import vllm_kunlun" in done.stdout + done.stderr


def test_cases_recorded_on_a_gpu():
    count = len(list(RECORDED.glob("*.safetensors")))
    assert count > 0
    assert statuses(moecheck.check("recorded", RECORDED)) == ["pass"] * count
    assert statuses(moecheck.check("cpu", RECORDED)) == ["pass"] * count
    files = [RECORDED / f"vllm-{scheme}.safetensors" for scheme in ("bf16", "fp8_block", "fp8_channel")]
    results = moecheck.check("recorded", *files, profile="vllm-triton-sm90")
    assert [result["verdict"] for result in results] == ["bit-exact"] * 3


def test_the_clamp_that_vllm_drops_is_caught_from_its_file():
    file = REPOSITORY / "cases" / "faults" / "vllm-drops-clamp.safetensors"
    with pytest.raises(moecheck.CheckFailed, match="FAIL"):
        moecheck.check("recorded", file)
    assert statuses(moecheck.check("cpu", file)) == ["pass"]
