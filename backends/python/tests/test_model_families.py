"""The reference and the checkpoint reader, held to transformers' own MoE blocks."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tiny_models import (
    TinyModel,
    language_config_class,
    moe_families,
    run_program,
    save_expected,
    tiny_config,
)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FEWEST_FAMILIES = 65


class FamiliesRefused(UserWarning):
    pass


@pytest.fixture(autouse=True)
def quiet_transformers():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def refusal_of(family, folder):
    """What moecheck says of a family that it does not know, or whose layer it lacks."""
    model_type = language_config_class(family).model_type
    file = folder / f"{family}.json"
    file.write_text(json.dumps({"model_type": model_type}))
    said = run_program("check", "--backend", "cpu", "--model", file, "--out", folder / "out").stdout
    if f"the model_type '{model_type}' needs" in said:
        return said.partition(" needs ")[2].partition(", which moecheck")[0]
    return "NEW: not in families.json" if f"'{model_type}' is not supported" in said else None


def test_each_family_agrees_with_its_own_block_or_is_refused_by_name(tmp_path):
    refused, wrong, agreeing = {}, {}, []
    for family in moe_families():
        if refusal := refusal_of(family, tmp_path):
            refused[family] = refusal
            continue
        TinyModel(tiny_config(family)).save(tmp_path / family)
        done = run_program("verify", tmp_path / family)
        if done.returncode == 0:
            agreeing.append(family)
        else:
            wrong[family] = done.stdout
    listed = "".join(f"\n  {family}: {need}" for family, need in refused.items())
    warnings.warn(f"{len(agreeing)} families agree. Refused:{listed}", FamiliesRefused, stacklevel=1)
    assert wrong == {}
    assert len(agreeing) >= FEWEST_FAMILIES


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nemotron_h", {"moe_latent_size": 64}),
        ("deepseek_v4", {"mlp_layer_types": ["hash_moe"] * 4}),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid"}),
        ("lfm2_moe", {"use_expert_bias": False}),
        ("step3p7", {"swiglu_limits": [0.0] * 4}),
    ],
)
def test_a_familys_other_forms_agree(tmp_path, family, changes):
    TinyModel(tiny_config(family, **changes)).save(tmp_path)
    done = run_program("verify", tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("family", ["gemma4", "longcat_flash", "phimoe", "hy_v4"])
def test_a_backend_is_checked_on_a_familys_folder_and_on_its_config(tmp_path, family):
    TinyModel(tiny_config(family)).save(tmp_path / family)
    for arguments in ([tmp_path / family], ["--model", tmp_path / family, "--tokens", "9"]):
        done = run_program("check", "--backend", "cpu", "--out", tmp_path / "out", *arguments)
        assert done.returncode == 0, done.stdout


def test_a_wrong_expectation_is_noticed(tmp_path):
    model = TinyModel(tiny_config("qwen3_moe"))
    model.save(tmp_path)
    expected = model.run()
    save_expected(tmp_path, expected | {"output_f32": expected["output_f32"] * 1.001}, model.layer)
    assert run_program("verify", tmp_path).returncode == 1


def test_a_released_model_on_a_real_prompt(tmp_path):
    try:
        snapshot = snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{GRANITE} cannot be downloaded: {error}")
    layer = 2
    model = transformers.AutoModel.from_pretrained(snapshot, num_hidden_layers=layer + 1, dtype=torch.float32)
    block = model.layers[layer].block_sparse_moe
    inputs = []
    block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].bfloat16()))
    prompt = "A mixture of experts sends each token to a few of its feed-forward networks, because"
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(snapshot)(prompt, return_tensors="pt"))
        out = block(inputs[0].float())
    folder = tmp_path / "granite"
    folder.mkdir()
    for file in Path(snapshot).iterdir():
        (folder / file.name).symlink_to(file)
    out = out[0] if isinstance(out, tuple) else out
    save_expected(folder, {"hidden_states": inputs[0][0], "output_f32": out[0]}, layer)

    check = ("check", "--backend", "cpu", "--out", tmp_path / "out", "--no-identify")
    for arguments in (
        ("verify", folder),
        (*check, folder, "--layer", str(layer)),
        (*check, folder, "--layer", str(layer), "--scheme", "fp8_block"),
        (*check, "--model", GRANITE, "--tokens", "2"),
    ):
        done = run_program(*arguments)
        assert done.returncode == 0, done.stdout
