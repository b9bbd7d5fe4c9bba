"""Reads moecheck's exports and a gate's Markdown with the programs that they are for. ci/exports runs it."""

import copy
import csv
import html
import json
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from prometheus_client.openmetrics.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
MOECHECK = ROOT / "build/moecheck"
COMPARE = "/usr/share/benchmark/compare.py"
AWKWARD = '=1+1;@a "b",\\n é ``c`\n\n# d <img src=e> [f](g) </details> {0} %s|h\t-2\n# EOF\n`'


def run(*command, exit_code=0, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
    assert done.returncode == exit_code, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def slowed(document, factor):
    document = copy.deepcopy(document)
    for result in document["results"]:
        result["median_us"] *= factor
        result["samples_us"] = [us * factor for us in result["samples_us"]]
    return document


def with_awkward_text(document):
    """Two timed results and a failure."""
    document = copy.deepcopy(document)
    header = document["run"]
    header |= dict.fromkeys(("label", "host", "suite"), AWKWARD)
    header["backends"][0] |= dict.fromkeys(("name", "version", "device"), AWKWARD)
    header["devices"][0] |= dict.fromkeys(("name", "driver"), AWKWARD)
    del document["results"][3:]
    for result in document["results"]:
        result |= dict.fromkeys(("backend", "tactic", "device", "message"), AWKWARD)
        result["case"] += AWKWARD
    failure = document["results"][2]
    kept = ("case", "backend", "tactic", "device", "verdict", "message", "profile", "output_hash", "checks")
    document["results"][2] = {key: failure[key] for key in kept} | {
        "status": "fail",
        "rows_checked": 1,
        "diagnosis": dict.fromkeys(("stage", "extent", "pattern", "replay"), AWKWARD),
    }
    return document


class Exports(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.h100 = json.loads((ROOT / "reports/tests/h100-grid.json").read_bytes())

    def stored(self, name, document):
        path = self.folder / f"{name}.json"
        path.write_text(json.dumps(document), encoding="utf-8")
        return path

    def exported(self, *runs):
        out = self.folder / f"{runs[0].stem}-report"
        run(MOECHECK, "report", *runs, "--out", out)
        return out

    def compared(self, before, after):
        dump = self.folder / "differences.json"
        files = (before / "benchmark.json", after / "benchmark.json")
        run("/usr/bin/python3", COMPARE, "--dump_to_json", dump, "benchmarks", *files)
        return json.loads(dump.read_bytes())

    def metrics(self, out):
        text = (out / "metrics.txt").read_text(encoding="utf-8")
        run("promtool", "check", "metrics", stdin=text)
        return {family.name: family.samples for family in text_string_to_metric_families(text)}

    def rows(self, out, delimiter=","):
        with (out / "results.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file, delimiter=delimiter, strict=delimiter == ","))

    def test_compare_py_finds_the_slowdown_of_every_point(self):
        before = self.exported(self.stored("before", self.h100))
        after = self.exported(self.stored("after", slowed(self.h100, 1.25)))
        differences = self.compared(before, after)
        medians = [row for row in differences if row.get("aggregate_name") == "median"]
        tests = [row["utest"] for row in differences if row.get("utest")]
        self.assertEqual([len(medians), len(tests)], [len(self.h100["results"])] * 2)
        for row, result in zip(medians, self.h100["results"], strict=True):
            self.assertEqual(row["name"], f"cuda/{result['tactic']}/{result['case']}_median")
            self.assertAlmostEqual(row["measurements"][0]["time"], 0.25, places=4)
        self.assertLess(max(test["time_pvalue"] for test in tests), 1e-6)

    def test_metrics_and_rows_hold_every_time(self):
        out = self.exported(self.stored("run", self.h100))
        seconds = {s.labels["case"]: s.value for s in self.metrics(out)["moecheck_median_seconds"]}
        header, *rows = self.rows(out)
        microseconds = {row[header.index("case")]: float(row[header.index("median_us")]) for row in rows}
        for result in self.h100["results"]:
            self.assertAlmostEqual(seconds[result["case"]] * 1e6 / result["median_us"], 1, places=4)
            self.assertAlmostEqual(microseconds[result["case"]] / result["median_us"], 1, places=4)

    def test_promtool_can_refuse(self):
        run("promtool", "check", "metrics", stdin='moecheck_results{case="a"b"} 1\n', exit_code=1)

    def test_a_fresh_check_and_bench_export_together(self):
        for kind, line in (("check", "int8 tokens=3"), ("bench", "bf16 tokens=2")):
            run(MOECHECK, kind, "--backend", "cpu", line, "--threads", "1", "--out", self.folder / kind)
        out = self.exported(self.folder / "check", self.folder / "bench")
        counts = self.metrics(out)["moecheck_results"]
        self.assertEqual({s.labels["scheme"] for s in counts if s.value}, {"int8", "bf16"})
        self.assertEqual({s.labels["status"] for s in counts if s.value}, {"pass"})
        self.assertEqual(len(self.rows(out)) - 1, sum(s.value for s in counts))
        self.assertIn("median", {row.get("aggregate_name") for row in self.compared(out, out)})

    def test_awkward_text_stays_text_in_the_exports(self):
        out = self.exported(self.stored("run", with_awkward_text(self.h100)))
        samples = self.metrics(out)["moecheck_median_seconds"]
        self.assertEqual([s.labels["backend"] for s in samples], [AWKWARD] * 2)
        self.assertEqual(sum(row.get("aggregate_name") == "median" for row in self.compared(out, out)), 2)
        header, *rows = self.rows(out)
        self.assertEqual([row[header.index("backend")].replace("'", "") for row in rows], [AWKWARD] * 3)
        for delimiter in ",;\t":
            cells = [cell.strip() for row in self.rows(out, delimiter) for cell in row]
            self.assertEqual([cell for cell in cells if cell.startswith(tuple("=+-@"))], [])

    def test_awkward_text_stays_code_in_a_gates_markdown(self):
        before = with_awkward_text(self.h100)
        after = with_awkward_text(slowed(self.h100, 1.25))
        after["run"]["backends"][0]["version"] += "2"
        after["results"][1] = with_awkward_text(slowed(self.h100, 0.5))["results"][1]
        after["results"][2]["diagnosis"]["stage"] += "2"
        summary = self.folder / "gate.md"
        runs = (self.stored("before", before), self.stored("after", after))
        run(MOECHECK, "gate", *runs, "--markdown", summary, exit_code=1)
        page = run("cmark-gfm", "--unsafe", "-e", "table", "-e", "autolink", "-e", "strikethrough", summary)
        for title in ("New failures", "Slowdowns", "What changed", "Speedups"):
            self.assertIn(title, page)
        self.assertIn(re.sub(r"[\n\t]", " ", AWKWARD), html.unescape(page))
        outside = re.sub(r"<code>[^<]*</code>", "", page)
        self.assertNotRegex(outside, r"[@`é|]|img")
        ours = {"h3", "h4", "p", "strong", "ul", "li", "details", "summary"}
        self.assertLessEqual(set(re.findall(r"</?(\w+)", outside)), ours)


if __name__ == "__main__":
    unittest.main()
