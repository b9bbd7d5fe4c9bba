"""Prints the pins of the runs that ci/pins left in a folder."""

import json
import sys
from pathlib import Path


def outcome(result):
    width = f" {100 * result['bound_width']:.4g}%" if "bound_width" in result else ""
    return f"{result['status']} {result['verdict'] or '-'}{width}"


folder = Path(sys.argv[1])
for result in json.loads((folder / "results.json").read_text())["results"]:
    print(f"{result['case']} | {result['output_hash']} | {outcome(result)}")
for fault in json.loads((folder / "selftest.json").read_text())["faults"]:
    proof = fault["result"] if fault["caught"] else None
    name = f"{fault['name']} in {fault['scheme']}" if fault["scheme"] else fault["name"]
    if proof and fault["stage"] == "state":
        # Which case meets a stale cache first depends on the addresses that the system hands out.
        print(f"{name} | caught")
    else:
        print(f"{name} | " + (f"{proof['case']} | {outcome(proof)}" if proof else "missed"))
