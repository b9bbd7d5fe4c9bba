"""Quantized checkpoints whose tensors are packed, and then unpacked, by their producers' own libraries."""

import importlib
import importlib.util
import json
import sys
import types

import pytest
import torch
from safetensors.torch import save_file
from tiny_models import run_program, save_expected
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

EXPERTS, HIDDEN, WIDTH, GROUP = 2, 256, 128, 32
BLOCK = "model.layers.0.mlp"
SHAPES = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
# The libraries round what they unpack to 16 bits.
UNPACKED_IN_16_BITS = 1e-2


def random_linears(dtype):
    torch.manual_seed(0)
    linears = {}
    for expert in range(EXPERTS):
        for projection, (rows, cols) in SHAPES.items():
            linear = nn.Linear(cols, rows, bias=False, dtype=dtype).requires_grad_(False)
            linear.weight.copy_(torch.randn(rows, cols) * (0.02 + 0.1 * torch.rand(rows, 1)))
            linears[f"{BLOCK}.experts.{expert}.{projection}"] = linear
    return linears


def write_config(folder, dtype="bfloat16", **keys):
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_hidden_layers": 1}
    routing = {"num_experts": EXPERTS, "num_experts_per_tok": EXPERTS}
    config = {"model_type": "qwen3_moe", "dtype": dtype, **sizes, **routing, **keys}
    (folder / "config.json").write_text(json.dumps(config))


def assert_read_as(scheme, folder, stored, values, limit=UNPACKED_IN_16_BITS):
    """`values` has each linear's weight as its producer unpacks `stored`."""
    router = (torch.randn(EXPERTS, HIDDEN) * 0.05).bfloat16()
    tensors = {name: tensor.contiguous() for name, tensor in stored.items()}
    save_file(tensors | {f"{BLOCK}.gate.weight": router}, folder / "model.safetensors")
    x = torch.randn(8, HIDDEN).bfloat16().half().float()
    out = 0
    for expert, weight in enumerate((x @ router.float().T).softmax(1).T):
        gate, up, down = (values[f"{BLOCK}.experts.{expert}.{name}"].float() for name in SHAPES)
        out += weight[:, None] * ((nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T)
    save_expected(folder, {"hidden_states": x, "output_f32": out}, layer=0, limit=limit)
    done = run_program("verify", folder)
    assert done.returncode == 0, done.stdout

    lines = []
    for arguments in ([folder], ["--model", folder, "--tokens", "3"]):
        done = run_program("check", "--backend", "cpu", "--no-identify", "--out", folder / "out", *arguments)
        assert done.returncode == 0, done.stdout
        lines += json.loads((folder / "out" / "results.json").read_text())["results"]
    assert {result["scheme"] for result in lines} == {scheme}


def as_model(linears):
    model = nn.Module()
    for name, linear in linears.items():
        parent = model
        for part in name.split(".")[:-1]:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(name.rpartition(".")[2], linear)
    return model


def calibrate(linear, utils):
    """What llm-compressor's min-max observer does."""
    arguments, weight = linear.quantization_scheme.weights, linear.weight.float()
    if hasattr(linear, "weight_global_scale"):
        linear.weight_global_scale.copy_(utils.generate_gparam(weight.min(), weight.max()))
    rows, cols = (*linear.weight_scale.shape, 1)[:2]
    blocks = weight.reshape(rows, len(weight) // rows, cols, -1)
    scale, zero = utils.calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, getattr(linear, "weight_global_scale", None)
    )
    linear.weight_scale.copy_(scale.reshape(linear.weight_scale.shape))
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.copy_(zero.reshape(linear.weight_zero_point.shape))
    for name, value in (("input_scale", 0.02), ("input_global_scale", 300.0)):
        if hasattr(linear, name):
            getattr(linear, name).fill_(value)


@pytest.mark.parametrize(
    ("preset", "changes", "scheme"),
    [
        ("W4A16", {"group_size": GROUP}, "int4_a16"),
        ("W4A16_ASYM", {}, "int4_a16"),
        ("W4AFP8", {}, "int4_a8"),
        ("W4A8", {}, "int4_int8"),
        ("W8A16", {}, "int8_group_a16"),
        ("W8A16", {"strategy": "channel", "group_size": None}, "int8_a16"),
        ("FP8", {}, "fp8_tensor"),
        ("FP8_BLOCK", {}, "fp8_block"),
        ("FP8_BLOCK", None, "fp8_block_a16"),
        ("FP8_DYNAMIC", None, "fp8_channel_a16"),
        ("MXFP4", {}, "mxfp4"),
        ("MXFP4A16", {}, "mxfp4_a16"),
        ("MXFP8", {}, "mxfp8"),
        ("MXFP8A16", {}, "mxfp8_a16"),
        ("NVFP4", {}, "nvfp4"),
        ("NVFP4A16", {}, "nvfp4_a16"),
    ],
)
def test_compressed_tensors(tmp_path, preset, changes, scheme):
    """`changes` are to the preset's weights. None drops its activations."""
    library = pytest.importorskip("compressed_tensors")
    quantization = library.quantization
    group = quantization.preset_name_to_scheme(preset, ["Linear"])
    group.weights = type(group.weights)(**group.weights.model_dump() | (changes or {}))
    if changes is None:
        group.input_activations = None
    linears = random_linears(torch.bfloat16)
    model = as_model(linears)
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"0": group}))
    for linear in linears.values():
        calibrate(linear, quantization.utils)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_config(tmp_path)
    compressor.update_config(tmp_path)
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    compressor.decompress_model(model)
    assert_read_as(scheme, tmp_path, stored, {name: linear.weight for name, linear in linears.items()})


def import_alone(monkeypatch, name):
    """Skips the package's __init__, which imports models of an older transformers."""
    root = name.partition(".")[0]
    if (found := importlib.util.find_spec(root)) is None:
        pytest.skip(f"{root} is not installed")
    package = types.ModuleType(root)
    package.__path__ = found.submodule_search_locations
    monkeypatch.setitem(sys.modules, root, package)
    return importlib.import_module(name)


def integer_grid(linear, bits, symmetric):
    """Scales and zero points [rows, groups], with the weight moved onto them."""
    groups = linear.weight.float().unflatten(1, (-1, GROUP))
    middle = 2 ** (bits - 1)
    zeros = torch.full(groups.shape[:2], middle) if symmetric else torch.randint(6, 10, groups.shape[:2])
    scales = (groups.abs().amax(2) / (middle - 1)).half().float()
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 2 * middle - 1)
    linear.weight.copy_(((codes - zeros[..., None]) * scales[..., None]).flatten(1))
    return scales, zeros


@pytest.mark.parametrize(
    ("bits", "symmetric", "scheme"),
    [(4, True, "int4_a16"), (4, False, "int4_a16"), (8, True, "int8_group_a16")],
)
def test_gptq(tmp_path, monkeypatch, bits, symmetric, scheme):
    library = import_alone(monkeypatch, "auto_gptq.nn_modules.qlinear.qlinear_cuda_old")
    stored, values = {}, {}
    for name, linear in random_linears(torch.float32).items():
        packed = library.QuantLinear(bits, GROUP, linear.in_features, linear.out_features, bias=False)
        packed.pack(linear, *integer_grid(linear, bits, symmetric), g_idx=None)
        values[name] = packed(torch.eye(linear.in_features)).T
        stored |= {f"{name}.{part}": tensor for part, tensor in packed.half().state_dict().items()}
    keys = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": symmetric, "desc_act": False}
    write_config(tmp_path, "float16", quantization_config=keys)
    assert_read_as(scheme, tmp_path, stored, values, limit=1e-5)


def test_awq(tmp_path, monkeypatch):
    library = import_alone(monkeypatch, "awq.modules.linear.gemm")
    stored, values = {}, {}
    for name, linear in random_linears(torch.float32).items():
        scales, zeros = (tensor.T.contiguous() for tensor in integer_grid(linear, 4, symmetric=False))
        packed = library.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales, zeros=zeros)
        values[name] = library.dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP
        ).T
        stored |= {f"{name}.{part}": tensor for part, tensor in packed.state_dict().items()}
    keys = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    write_config(tmp_path, "float16", quantization_config=keys)
    assert_read_as("int4_a16", tmp_path, stored, values, limit=1e-5)


@pytest.mark.parametrize(("block", "transposed"), [(128, False), (128, True), (32, False)])
def test_fused_block_fp8_of_transformers(tmp_path, block, transposed):
    config = FineGrainedFP8Config(weight_block_size=(block, block))
    quantizer = types.SimpleNamespace(quantization_config=config)
    weights = torch.stack([linear.weight.flatten() for linear in random_linears(torch.float32).values()])
    gate, up, down = (weights[i::3].unflatten(1, shape) for i, shape in enumerate(SHAPES.values()))
    stored, unpacked = {}, []
    for name, fused in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
        packed = Fp8Quantize(quantizer).convert(
            {f"{BLOCK}.experts.{name}": fused.mT if transposed else fused}
        )
        value = Fp8Dequantize(quantizer)._dequantize_one(*packed.values(), torch.float32)
        unpacked.append(value.mT if transposed else value)
        stored |= packed
    parts = dict(zip(SHAPES, (*unpacked[0].chunk(2, 1), unpacked[1]), strict=True))
    values = {f"{BLOCK}.experts.{e}.{name}": part[e] for name, part in parts.items() for e in range(EXPERTS)}
    write_config(tmp_path, model_type="qwen3_vl_moe_text", quantization_config=config.to_dict())
    assert_read_as("fp8_block", tmp_path, stored, values, limit=1e-5)


def test_w4afp8(tmp_path):
    """Its producer is a script of TensorRT-LLM, so this packs as vLLM's reader unpacks."""
    stored, values = {}, {}
    for name, linear in random_linears(torch.float32).items():
        groups = linear.weight.unflatten(1, (-1, 128))
        scales = (groups.abs().amax(2) / 7).bfloat16().float()
        codes = (groups / scales[..., None]).round().clamp(-8, 7)
        values[name] = (codes * scales[..., None]).flatten(1)
        low, high = (codes.flatten(1).int() & 15).unflatten(1, (-1, 2)).unbind(2)
        stored[f"{name}.weight"] = (low | high << 4).to(torch.uint8).view(torch.int8)
        stored[f"{name}.weight_scale_inv"] = scales
        expert, _, projection = name.rpartition(".")
        short = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}[projection]
        stored[f"{expert}.{short}.input_scale"] = torch.tensor([0.02])
    write_config(tmp_path, quantization_config={"quant_method": "w4afp8"})
    assert_read_as("int4_a8", tmp_path, stored, values, limit=1e-5)
    static = ("--scheme", "int4_fp8_tensor", "--out", tmp_path / "out")
    assert run_program("check", "--backend", "cpu", tmp_path, *static).returncode == 0
