"""Times the cuda backend's whole layer beside vLLM's two Triton GEMMs alone, on the benchmark grid.

It needs torch, Triton and the files of vLLM 0.10.2, which need not be installed: an unpacked wheel will do.
"""

from __future__ import annotations

import argparse
import ast
import importlib.util
import json
import math
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

Config = dict[str, int]

BLOCK = 128
SAMPLES = 21
# Experts, top-k, hidden, and one rank's intermediate size.
LAYERS = {
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "deepseek-v3": (256, 8, 7168, 256),
    "mixtral-8x7b": (8, 2, 4096, 7168),
}
PEER_FUNCTIONS = (
    "write_zeros_to_output",
    "fused_moe_kernel",
    "invoke_fused_moe_kernel",
    "get_default_config",
)


@dataclass(frozen=True)
class Layer:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    fp8: bool


@dataclass(frozen=True)
class Operand:
    codes: torch.Tensor
    scales: torch.Tensor | None


def load_peer(source: Path, scratch: Path) -> ModuleType:
    """Its kernel and launcher, without the imports that need a built vLLM. Triton wants them in a file."""
    functions = [n for n in ast.parse(source.read_text()).body if getattr(n, "name", "") in PEER_FUNCTIONS]
    if len(functions) != len(PEER_FUNCTIONS):
        raise SystemExit(f"{source} does not define {', '.join(PEER_FUNCTIONS)}: is it from vLLM 0.10.2?")
    imports = "from typing import Any, Optional\nimport torch, triton\nimport triton.language as tl"
    path = scratch / "vllm_kernels.py"
    path.write_text("\n\n".join([imports, *map(ast.unparse, functions)]) + "\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    vars(module)["current_platform"] = SimpleNamespace(is_rocm=lambda: False)
    spec.loader.exec_module(module)
    return module


def nearest_tuned_config(folder: Path, layer: Layer, tokens: int, device: str) -> Config:
    """Of those for an H100 or H200 in this scheme: the nearest shape, and then this device's."""
    scheme = re.escape(f",dtype=fp8_w8a8,block_shape=[{BLOCK},{BLOCK}]" if layer.fp8 else "")
    candidates = []
    for path in folder.iterdir():
        if name := re.fullmatch(
            rf"E=(\d+),N=(\d+),device_name=(NVIDIA_H[12]00[^,]*){scheme}\.json", path.name
        ):
            ratios = (int(name[1]) / layer.experts, int(name[2]) / layer.intermediate)
            candidates.append(
                (sum(abs(math.log(r)) for r in ratios), name[3] != device.replace(" ", "_"), path)
            )
    by_tokens = json.loads(min(candidates)[-1].read_text())
    config: Config = by_tokens[min(filter(str.isdigit, by_tokens), key=lambda size: abs(int(size) - tokens))]
    return config


def random_operand(shape: tuple[int, ...], fp8: bool, dtype: torch.dtype = torch.bfloat16) -> Operand:
    """Weights have three axes, and a scale for each block; activations have one for each row of a block."""
    values = torch.randn(shape, dtype=dtype)
    if not fp8:
        return Operand(values, None)
    rows = shape[-2] // BLOCK if len(shape) == 3 else shape[-2]
    return Operand(values.to(torch.float8_e4m3fn), torch.ones(*shape[:-2], rows, shape[-1] // BLOCK))


def uniform_routing(layer: Layer, tokens: int, experts_in_use: int) -> torch.Tensor:
    """Few tokens take the time of the weights that they read, so both sides must use as many experts."""
    for _ in range(10_000):
        ids = torch.rand(tokens, layer.experts).topk(layer.top_k).indices
        if len(ids.unique()) == experts_in_use:
            return ids
    raise SystemExit(f"no routing of {tokens} tokens used {experts_in_use} experts")


def sorted_routes(ids: torch.Tensor, experts: int, tile: int) -> tuple[torch.Tensor, ...]:
    """As moe_align_block_size gives them: routes by expert in whole tiles, each tile's expert, a count."""
    flat = ids.flatten()
    tiles = (torch.bincount(flat, minlength=experts) + tile - 1) // tile
    routes = torch.full((len(flat) + experts * (tile - 1),), len(flat), dtype=torch.int32)
    tile_experts = torch.zeros(-(-len(routes) // tile), dtype=torch.int32)
    first = 0
    for expert, count in enumerate(tiles.tolist()):
        own = (flat == expert).nonzero().flatten()
        routes[first * tile : first * tile + len(own)] = own
        tile_experts[first : first + count] = expert
        first += count
    return routes, tile_experts, torch.tensor([first * tile], dtype=torch.int32)


def two_gemms(
    peer: ModuleType, layer: Layer, weights: tuple[Operand, Operand], ids: torch.Tensor, config: Config
) -> Callable[[], None]:
    """Returns the function that launches both, after checking one row of each."""
    tokens = len(ids)
    dtype = torch.bfloat16 if layer.fp8 else weights[0].codes.dtype
    schedule = sorted_routes(ids, layer.experts, config["BLOCK_SIZE_M"])
    route_weights = torch.ones(tokens, layer.top_k)
    inputs = (
        random_operand((tokens, layer.hidden), layer.fp8, dtype),
        random_operand((tokens * layer.top_k, layer.intermediate), layer.fp8, dtype),
    )
    outputs = [torch.zeros(tokens, layer.top_k, w.codes.shape[1], dtype=dtype) for w in weights]

    def launch() -> None:
        for second, (a, b, c) in enumerate(zip(inputs, weights, outputs, strict=True)):
            peer.invoke_fused_moe_kernel(
                *(a.codes, b.codes, c, a.scales, b.scales, None, route_weights, *schedule),
                mul_routed_weight=bool(second),
                top_k=1 if second else layer.top_k,
                config=config,
                compute_type=peer.tl.bfloat16 if dtype == torch.bfloat16 else peer.tl.float16,
                use_fp8_w8a8=layer.fp8,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=[BLOCK, BLOCK] if layer.fp8 else None,
            )

    launch()
    for a, b, c in zip(inputs, weights, outputs, strict=True):
        expected = b.codes[ids[-1, -1]].float() @ a.codes[-1].float()
        if not (c[-1, -1].float() - expected).norm() < 0.02 * expected.norm():
            raise SystemExit(f"vLLM's kernel gave a wrong row with {config}, so it was not timed")
    return launch


def median_us(launch: Callable[[], None]) -> float:
    """As `bench` times: a graph's replay between two events, after reading far more than the cache holds."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    flushed = torch.zeros(128 << 20, dtype=torch.float32)
    samples = []
    for _ in range(3 + SAMPLES):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flushed.max()
        start.record()
        graph.replay()
        stop.record()
        torch.cuda.synchronize()
        samples.append(1e3 * start.elapsed_time(stop))
    return float(statistics.median(samples[3:]))


def time_peer(peer: ModuleType, configs: Path, result: dict[str, Any]) -> float:
    """The better of its default and its nearest tuned configuration, on the shape of one of our results."""
    layer = Layer(*LAYERS[result["case"].split()[0]], fp8=result["scheme"] == "fp8_block")
    tokens = int(dict(word.split("=", 1) for word in result["case"].split() if "=" in word)["tokens"])
    weights = (
        random_operand((layer.experts, 2 * layer.intermediate, layer.hidden), layer.fp8),
        random_operand((layer.experts, layer.hidden, layer.intermediate), layer.fp8),
    )
    expert_bytes = sum(w.codes[0].nbytes for w in weights)
    token_bytes = tokens * (4 * layer.hidden + 8 * layer.top_k)
    ids = uniform_routing(layer, tokens, round((result["bytes"] - token_bytes) / expert_bytes))
    default = peer.get_default_config(
        *(tokens, layer.experts, layer.intermediate, layer.hidden, layer.top_k),
        *(("fp8_w8a8", [BLOCK, BLOCK]) if layer.fp8 else (None, None)),
    )
    tuned = nearest_tuned_config(configs, layer, tokens, result["device"])
    return min(median_us(two_gemms(peer, layer, weights, ids, config)) for config in (default, tuned))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path, help="the folder of the package vllm")
    parser.add_argument("--moecheck", default="build/moecheck")
    parser.add_argument("--out", type=Path, default=Path("moecheck-out/vllm-peer"))
    options, bench_options = parser.parse_known_args()
    folder = options.vllm / "model_executor/layers/fused_moe"
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        peer = load_peer(folder / "fused_moe.py", Path(scratch))
        bench = ["bench", "--backend", "cuda", "--suite", "grid", "--set", "route=given"]
        # As many as the peer gets: a longer run draws the clocks down.
        bench += ["--samples", str(SAMPLES)]
        subprocess.run([options.moecheck, *bench, "--out", options.out, *bench_options], check=True)
        speedups = []
        for result in json.loads((options.out / "results.json").read_text())["results"]:
            peer_us = time_peer(peer, folder / "configs", result)
            speedups.append(peer_us / result["median_us"])
            print(f"{result['median_us']:7.0f} /{peer_us:6.0f} us  {speedups[-1]:.2f}x  {result['case']}")
    mean = statistics.geometric_mean(speedups)
    print(f"{mean:.3f} times as fast in the geometric mean, from {min(speedups):.3f} to {max(speedups):.3f}")


if __name__ == "__main__":
    main()
