#!/usr/bin/env python3
"""Measures how often `moecheck gate` raises a false alarm, and how often it catches a real slowdown.

Every run is a fresh `moecheck bench`. The slow ones do more work, through tests/plugins/slowed.c. Runs that
are in --out already are not made again, so they can be gated with other options on any machine.
"""

import argparse
import itertools
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SIX_POINTS = "--suite grid --model qwen3-30b-a3b --tokens 1,16,128"
WRAPPER = "tests/plugins/slowed.so"
CALIBRATION_RUNS = 5
MOST_BYTES = 256 << 20
# A point that cannot be slowed by less than this times the aim is left alone, so no catch is too easy.
MOST_OVERSHOOT = 1.1
NEAR_ENOUGH = 0.05  # of the aim

Times = dict[str, float]  # microseconds by point


def load(run: Path) -> Any:
    return json.loads((run / "results.json").read_text(encoding="utf-8"))


def times_of(run: Path) -> Times:
    results = load(run)["results"]
    times = {f"{r['scheme']}/{r['rows']}": r["median_us"] for r in results if "median_us" in r}
    if len(times) != len(results):
        sys.exit(f"In {run}, each point must have a time, and differ from the others in scheme or tokens.")
    return times


@dataclass
class Bench:
    build: Path
    plugin: Path
    cases: list[str]
    out: Path

    def run(self, name: str, slowing: dict[str, str]) -> Path:
        folder = self.out / name
        if (folder / "results.json").exists() and load(folder)["run"]["complete"]:
            return folder
        start = time.monotonic()
        command: list[str | Path] = [self.build / "moecheck", "bench", "--backend", self.build / WRAPPER]
        # Or a device without a data sheet would have its ceilings measured in every run.
        first = self.out / "plain-0"
        if folder != first and load(first)["run"]["devices"][0].get("peaks"):
            command += ["--hardware", first / "results.json"]
        done = subprocess.run(
            [*command, *self.cases, "--out", folder],
            env=os.environ | {"SLOWED_PLUGIN": str(self.plugin)} | slowing,
            capture_output=True,
            text=True,
        )
        if done.returncode != 0:
            sys.exit(f"bench failed:\n{done.stdout}{done.stderr}")
        shown = " ".join(f"{us:.1f}" for us in times_of(folder).values())
        print(f"{name}: {shown} µs, in {time.monotonic() - start:.1f} s", flush=True)
        return folder


def filling(sizes: dict[str, int]) -> dict[str, str]:
    return {"SLOWED_BYTES": " ".join(f"{point}={size}" for point, size in sizes.items())}


def next_size(tried: list[tuple[int, float]], aim: float) -> int:
    """Between the nearest sizes on either side. A fill has a fixed cost, which may exceed the aim."""
    below = max((entry for entry in tried if entry[1] <= aim), default=None)
    above = min((entry for entry in tried if entry[1] > aim), default=None)
    if below and above:
        size = below[0] + (above[0] - below[0]) * (aim - below[1]) / (above[1] - below[1])
    elif above:
        size = above[0] * (aim / above[1]) ** 4
    else:
        largest, share = max(tried)
        size = largest * (aim / max(share, aim / 2)) ** 1.5
    return min(max(round(size / 256) * 256, 256), MOST_BYTES)


def is_settled(tried: list[tuple[int, float]], aim: float) -> bool:
    size, share = tried[-1]
    return abs(share / aim - 1) <= NEAR_ENOUGH or (size == 256 and share > aim)


def calibrate(bench: Bench, plain: Times, aim: float) -> dict[str, str]:
    """Finds for each point the fill that adds `aim` to its time."""
    sizes = {point: min(round(aim * us * 4000) * 256, MOST_BYTES) for point, us in plain.items()}  # at 1 TB/s
    tried: dict[str, list[tuple[int, float]]] = {point: [] for point in plain}
    for number in range(CALIBRATION_RUNS):
        for point, us in times_of(bench.run(f"calibration-{number}", filling(sizes))).items():
            tried[point].append((sizes[point], us / plain[point] - 1))
            sizes[point] = next_size(tried[point], aim)
        if all(is_settled(entries, aim) for entries in tried.values()):
            break
    for point, entries in tried.items():
        if min(share for _, share in entries) > MOST_OVERSHOOT * aim:
            print(f"{point} is left alone: every fill that was tried slows it too much.")
            sizes[point] = 0
    return filling(sizes)


def make_runs(bench: Bench, gates: int, aim: float) -> tuple[list[Path], list[Path]]:
    plain = [bench.run(f"plain-{number}", {}) for number in range(min(3, gates + 1))]
    slowing = {"SLOWED_SHARE": str(aim)}
    if load(plain[0])["run"]["devices"][0].get("accelerator"):
        slowing = calibrate(bench, typical_times(plain), aim)
    slow = []
    for number in range(gates):  # in turns, so that a drift reaches both
        slow.append(bench.run(f"slow-{number}", slowing))
        if len(plain) <= gates:
            plain.append(bench.run(f"plain-{len(plain)}", {}))
    return plain, slow


def typical_times(runs: list[Path]) -> Times:
    times = [times_of(run) for run in runs]
    return {point: statistics.median(each[point] for each in times) for point in times[0]}


@dataclass
class Gate:
    command: list[str]

    def exit_codes(self, pairs: list[tuple[Path, Path]]) -> list[int]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(lambda pair: self.exit_code(*pair), pairs))

    def exit_code(self, baseline: Path, run: Path) -> int:
        done = subprocess.run([*self.command, baseline, run], capture_output=True, text=True)
        # A gate that fails on anything but speed would count as a catch.
        only_speed = done.returncode != 1 or "Gate: FAILED. Slowdowns" in done.stdout
        if done.returncode not in (0, 1, 3) or not only_speed:
            sys.exit(f"gate {baseline} {run}:\n{done.stdout}{done.stderr}")
        return done.returncode


def with_one_slow_point(plain: Path, slow: Path, index: int, folder: Path) -> Path:
    document = load(plain)
    document["results"][index] = load(slow)["results"][index]
    folder.mkdir(exist_ok=True)
    (folder / "results.json").write_text(json.dumps(document), encoding="utf-8")
    return folder


def print_points(gate: Gate, plain: list[Path], slow: list[Path], scratch: Path) -> None:
    print(f"\n{'point':<18}{'µs':>10}{'noise':>9}{'slowed by':>11}  caught if it alone is slow")
    slowed = typical_times(slow)
    for index, (point, us) in enumerate(typical_times(plain).items()):
        noise = statistics.stdev(math.log(times_of(run)[point]) for run in plain)
        caught = sum(
            gate.exit_code(baseline, with_one_slow_point(other, run, index, scratch)) == 1
            for (baseline, other), run in zip(itertools.pairwise(plain), slow, strict=True)
        )
        print(f"{point:<18}{us:>10.1f}{noise:>9.2%}{slowed[point] / us - 1:>11.2%}  {caught} of {len(slow)}")


def tally(codes: list[int]) -> str:
    return f"{codes.count(1)} of {len(codes)} failed, {codes.count(3)} refused"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cuda", help="a built-in backend, or a plug-in's path")
    parser.add_argument("--cases", default=SIX_POINTS, help="arguments for bench (default: %(default)s)")
    parser.add_argument("--gate", default="--threshold 3", help="arguments for gate (default: %(default)s)")
    parser.add_argument("--slowdown", type=float, default=5, help="in percent (default: %(default)s)")
    parser.add_argument("--gates", type=int, default=20, help="of each kind (default: %(default)s)")
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parents[2] / "build")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs")
    options = parser.parse_args()
    if options.gates < 1 or not options.slowdown > 0:
        parser.error("--gates and --slowdown must be above zero")

    build = options.build.resolve()
    is_path = options.backend.endswith(".so")
    plugin = Path(options.backend).resolve() if is_path else build / f"lib/moecheck/{options.backend}.so"
    for file in (build / "moecheck", plugin, build / WRAPPER):
        if not file.exists():
            parser.error(f"there is no {file}: run ci/build")
    bench = Bench(build, plugin, shlex.split(options.cases), options.out)
    plain, slow = make_runs(bench, options.gates, options.slowdown / 100)

    gate = Gate([str(build / "moecheck"), "gate", *shlex.split(options.gate)])
    print_points(gate, plain, slow, options.out / "one-slow-point")
    same = gate.exit_codes(list(itertools.pairwise(plain)))
    slower = gate.exit_codes(list(zip(plain, slow, strict=False)))
    print(f"\nOn {load(plain[0])['run']['devices'][0]['name']}, with {options.gate}:")
    print(f"Against itself: {tally(same)}")
    print(f"  of all pairs: {tally(gate.exit_codes(list(itertools.permutations(plain, 2))))}")
    print(f"Slowed:         {tally(slower)}")
    print(f"  of all pairs: {tally(gate.exit_codes(list(itertools.product(plain, slow))))}")
    before = typical_times(plain)
    most = max(us / before[point] - 1 for point, us in typical_times(slow).items())
    if most > MOST_OVERSHOOT * options.slowdown / 100:
        print(f"A point was slowed by {most:.1%}, so catching it shows nothing about {options.slowdown:g}%.")
        return 1
    return 0 if not any(same) and slower.count(1) >= 0.95 * len(slower) else 1


if __name__ == "__main__":
    sys.exit(main())
