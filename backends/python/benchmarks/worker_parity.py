"""Times one plug-in's kernel through the C++ worker and through the Python worker.

Exits with 1 if the two differ by more than 3% at any point. It needs torch for the plug-in's device.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

BRIDGE = Path(__file__).with_name("plugin_bridge.py")
TOLERANCE = 0.03
CASES = ("qwen3-30b-a3b bf16 route=given", "qwen3-30b-a3b fp8_block route=given")


def bench(arguments: argparse.Namespace, backend: str) -> dict[str, float]:
    """The median microseconds of each point, by its case line."""
    environment = {
        "MOECHECK_PYTHON": sys.executable,
        **os.environ,
        "MOECHECK_BRIDGED_PLUGIN": str(arguments.plugin.resolve()),
        "MOECHECK_BRIDGED_DEVICE": arguments.device,
    }
    with tempfile.TemporaryDirectory() as out:
        command = [arguments.moecheck, "bench", "--backend", backend, "--out", out, *arguments.cases]
        command += ["--tokens", arguments.tokens, "--samples", str(arguments.samples)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode != 0:
            raise SystemExit(done.stdout + done.stderr)
        results = json.loads(Path(out, "results.json").read_bytes())["results"]
    return {result["case"]: result["median_us"] for result in results}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--moecheck", default="build/moecheck")
    parser.add_argument("--plugin", type=Path, default="build/lib/moecheck/cuda.so")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tokens", default="1,16")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each worker, which take turns")
    arguments = parser.parse_args()

    backends = (str(arguments.plugin.resolve()), f"python:{BRIDGE}:layer")
    medians: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        for backend in backends:
            for case, microseconds in bench(arguments, backend).items():
                medians[case][backend].append(microseconds)

    print("| Case | C++ worker, µs | Python worker, µs | Difference |\n|---|---|---|---|")
    differences = []
    for case, by_backend in medians.items():
        native, bridged = (statistics.median(by_backend[backend]) for backend in backends)
        differences.append(bridged / native - 1)
        print(f"| `{case}` | {native:.2f} | {bridged:.2f} | {differences[-1]:+.1%} |")
    return int(max(map(abs, differences)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
