"""What the program printed and stored, for the tests in Python."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]


@dataclass
class Run:
    code: int
    text: str
    results: list[Result]
    about: dict[str, Any]

    def by_tactic(self) -> dict[str, Result]:
        return {result["tactic"]: result for result in self.results}

    def column(self, key: str, tactic: str | None = None) -> list[Any]:
        return [result.get(key) for result in self.results if tactic in (None, result["tactic"])]


def finished_run(code: int, text: str, out: Path) -> Run:
    path = out / "results.json"
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    return Run(code, text, stored.get("results", []), stored.get("run", {}))
