#!/usr/bin/env python3
"""Times the reference beside torch's float32 loop, and says whether it meets its four speed targets.

Needs torch and safetensors, a built `layer_benchmark`, and 2 GB of temporary disk space.
Exits 0 if every target is met, 1 if not, and 2 if it could not measure.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

try:
    import torch
    from safetensors.torch import load_file
except ImportError as missing:
    print(f"{missing}; run this with a Python that has torch and safetensors", file=sys.stderr)
    sys.exit(2)

import torch_peer
from torch_peer import Tensors, Timing

SMALL, LARGE, HUGE = 16, 1024, 10240
GROWTH_SCHEME = "fp8_block"
# Fused Triton kernels on Hopper, at the tile height that uses wgmma.
TRITON = {"act_math": "correct", "round": "gemm1,act_fn,act,weighted,out", "epilogue": "w", "combine": "f32"}
HOPPER = {
    "bf16": {**TRITON, "unit": "sm90", "scaling": "none"},
    "fp8_block": {
        **TRITON,
        "unit": "sm90_wgmma_fp8",
        "scaling": "block",
        "x_quant": "vllm_group",
        "act_quant": "vllm_group",
    },
}
# Both sides must compute the same layer, but for the quantization of activations, which the peer omits.
MOST_DISTANCE = {"bf16": 0.02, "fp8_block": 0.15, "mxfp4": 0.5}
MB = 1e6


class MeasurementError(Exception):
    pass


@dataclass(frozen=True)
class Run(Timing):
    peak_bytes: float
    instructions: str


@dataclass(frozen=True)
class Point:
    profile: str
    ours: Timing
    peer: Timing


@dataclass
class Bench:
    timer: Path
    threads: int
    folder: Path
    dgemm_rate: float
    bandwidth: float

    @property
    def case_file(self) -> Path:
        return self.folder / "case.safetensors"

    @property
    def output_file(self) -> Path:
        return self.folder / "out.safetensors"

    def call(self, *words: object) -> Run:
        command = [str(word) for word in (self.timer, self.threads, *words)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise MeasurementError(f"{self.timer} {words[0]} failed: {done.stderr.strip()}")
        return Run(**json.loads(done.stdout))

    def time_ours(self, scheme: str, profile: str, tokens: int, runs: int) -> Run:
        return self.call(
            "time", self.case_file, tokens, profile_text(scheme, profile), runs, self.output_file
        )

    def compare(self, tensors: Tensors, scheme: str, tokens: int) -> list[Point]:
        runs = 5 if tokens == SMALL else 3
        expected = torch_peer.run_layer(tensors, scheme, tokens)
        peer = torch_peer.best_of(runs - 1, lambda: torch_peer.run_layer(tensors, scheme, tokens))
        products, weight_bytes = work_of(tensors, tokens)
        points = []
        for profile in profiles_of(scheme):
            ours = self.time_ours(scheme, profile, tokens, runs)
            distance = float((load_file(self.output_file)["out"].float() - expected).norm() / expected.norm())
            if not distance <= MOST_DISTANCE[scheme]:
                raise MeasurementError(
                    f"{scheme} under {profile} is {distance:.3g} away from the peer's output"
                )
            print(
                f"{profile:8}{scheme:10}{tokens:6}"
                f"{ours.wall:9.3f}{peer.wall:8.3f}{peer.wall / ours.wall:7.2f}"
                f"{ours.cpu:9.3f}{peer.cpu:8.3f}{peer.cpu / ours.cpu:7.2f}"
                f"{products / ours.wall / self.dgemm_rate:8.0%}"
                f"{weight_bytes / ours.wall / self.bandwidth:8.0%}",
                flush=True,
            )
            points.append(Point(profile, ours, peer))
        return points

    def judge_growth(self, tensors: Tensors) -> tuple[bool, str]:
        token_bytes = (
            2 * tensors["x"][0].nbytes + tensors["topk_ids"][0].nbytes + tensors["topk_weights"][0].nbytes
        )
        allowed = (HUGE - LARGE) * token_bytes
        small = self.time_ours(GROWTH_SCHEME, "exact", LARGE, 3)
        large = self.time_ours(GROWTH_SCHEME, "exact", HUGE, 3)
        growth, extra = large.wall / small.wall, large.peak_bytes - small.peak_bytes
        # A quarter more is left for each token's routes, and for what the allocator keeps.
        return growth <= 11 and extra <= 1.25 * allowed, (
            f"{LARGE} to {HUGE} tokens: time x{growth:.1f} (CPU x{large.cpu / small.cpu:.1f}; target 11), "
            f"memory +{extra / MB:.0f} MB (input and output +{allowed / MB:.0f} MB)"
        )

    def judge_whole_layer(self) -> tuple[bool, str]:
        line = f"model=deepseek-v3 scheme=fp8_block tokens={SMALL}"
        runs = [
            self.call("whole", line, profile_text("fp8_block", name)) for name in profiles_of("fp8_block")
        ]
        wall, cpu = max(run.wall for run in runs), max(run.cpu for run in runs)
        peak = max(run.peak_bytes for run in runs)
        return wall < 30 and peak < 2000 * MB, (
            "DeepSeek-V3 with weight generation, the slower profile: "
            f"{wall:.1f} s (CPU {cpu:.1f} s; target 30), {peak / MB:.0f} MB (target 2000)"
        )


def profiles_of(scheme: str) -> list[str]:
    return ["exact", "hopper"] if scheme in HOPPER else ["exact"]


def profile_text(scheme: str, profile: str) -> str:
    return json.dumps(HOPPER[scheme]) if profile == "hopper" else profile


def work_of(tensors: Tensors, tokens: int) -> tuple[int, int]:
    """The products of a call, and the bytes of the experts that it uses."""
    ids = tensors["topk_ids"][:tokens]
    products = 3 * ids.numel() * tensors["x"].shape[1] * (tensors["w13"].shape[1] // 2)
    expert_bytes = sum(tensor[0].nbytes for name, tensor in tensors.items() if name.startswith(("w13", "w2")))
    return products, expert_bytes * ids.unique().numel()


def judge_speedups(
    points: list[Point], profile: str, mean_target: float, least_target: float
) -> tuple[bool, str]:
    walls = [point.peer.wall / point.ours.wall for point in points if point.profile == profile]
    cpus = [point.peer.cpu / point.ours.cpu for point in points if point.profile == profile]
    return geometric_mean(walls) >= mean_target and min(walls) >= least_target, (
        f"{profile}: geometric mean x{geometric_mean(walls):.2f} (CPU x{geometric_mean(cpus):.2f}; "
        f"target {mean_target}), least x{min(walls):.2f} (CPU x{min(cpus):.2f}; target {least_target})"
    )


def measure(bench: Bench) -> list[tuple[bool, str]]:
    print(f"{bench.threads} threads, torch {torch.__version__}, load average {os.getloadavg()[0]:.1f}")
    print(f"DGEMM {bench.dgemm_rate / 1e9:.1f} G products/s, memory read {bench.bandwidth / 1e9:.1f} GB/s\n")
    print(f"{'':24}{'wall seconds':>24}{'CPU seconds':>24}{'share of':>16}")
    print("profile scheme    tokens     ours    peer  ratio     ours    peer  ratio   DGEMM  memory")
    points, others = [], []
    for scheme in MOST_DISTANCE:
        tokens = HUGE if scheme == GROWTH_SCHEME else LARGE
        written = bench.call(
            "write", f"model=qwen3-30b-a3b scheme={scheme} route=given tokens={tokens}", bench.case_file
        )
        tensors = load_file(bench.case_file)
        points += bench.compare(tensors, scheme, SMALL) + bench.compare(tensors, scheme, LARGE)
        if scheme == GROWTH_SCHEME:
            others = [bench.judge_whole_layer(), bench.judge_growth(tensors)]
    print(f"\nThe reference used {written.instructions}. The targets are set for wall time.")
    return [judge_speedups(points, "exact", 10, 2), judge_speedups(points, "hopper", 5, 1.2), *others]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parents[2] / "build")
    parser.add_argument("--threads", type=int, default=2, help="for both sides (default: 2)")
    options = parser.parse_args()
    timer = options.build / "benchmarks" / "layer_benchmark"
    if not timer.is_file():
        parser.error(f"{timer} is missing; run ci/build all_benchmarks, or give --build")
    if options.threads < 1:
        parser.error("--threads must be 1 or more")
    torch.set_num_threads(options.threads)
    ceilings = torch_peer.dgemm_products_per_second(), torch_peer.read_bytes_per_second()
    try:
        with tempfile.TemporaryDirectory() as folder:
            verdicts = measure(Bench(timer, options.threads, Path(folder), *ceilings))
    except MeasurementError as error:
        print(error, file=sys.stderr)
        return 2
    for number, (met, text) in enumerate(verdicts, 1):
        print(f"{number}. {'met   ' if met else 'MISSED'} {text}")
    return 0 if all(met for met, _ in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
