"""The page of several backends on two GPUs: the runs in h200/, and one of an H100."""

import json
import math
import re
from pathlib import Path

import pytest
from browser import Browser, assert_fits, choose, hover, moecheck, report, tile
from sample_runs import H100_RUN, ROOT, Document, write

H200 = Path(__file__).parent / "h200"
COMMITS = "https://example.invalid/kernels/commit/"
# The recorded runs have no labels, so two are made up for the two builds of `cuda`.
BEFORE, AFTER = "v0.1-4-g1a2b3c4", "5d6e7f8"
REASON = "Reported upstream: see https://example.invalid/issues/1."


def recorded(name: str) -> Document:
    return json.loads((H200 / f"{name}.json").read_text())


def failures_in(name: str) -> list[Document]:
    return [result for result in recorded(name)["results"] if "failure" in result]


def geometric_mean(values: list[float]) -> float:
    return math.exp(sum(map(math.log, values)) / len(values))


@pytest.fixture(scope="module")
def gpus(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The faster build of `cuda` is the baseline, and the slower follows it. A group of vLLM's is known."""
    folder = tmp_path_factory.mktemp("gpus")
    before, after = recorded("cuda-second"), recorded("cuda-first")
    before["run"] |= {"label": BEFORE, "started": "2026-12-30T21:24:08Z"}
    after["run"] |= {"label": AFTER}
    moecheck("gate", folder / "runs/baseline", write(folder / "runs/before", before), "--accept")
    write(folder / "runs/after", after)
    known = ["--known", folder / "known.json"]
    moecheck("excuse", H200 / "vllm.json", "--group", 1, "--reason", REASON, *known)
    others = [H200 / f"{name}.json" for name in ("data-path", "sglang", "vllm")]
    options = ["--threshold", 2, "--noise", 0.25, "--commit-url", COMMITS, *known]
    return report(folder, folder / "runs", *others, H100_RUN, *options)


@pytest.fixture(scope="module")
def compared(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("compared")
    moecheck("compare", "cuda/auto", "best", "--in", H200 / "data-path.json", "--out", folder)
    return folder / "report.html"


def test_the_gate_says_what_the_command_says(browser: Browser, gpus: Path) -> None:
    runs = gpus.parents[1] / "runs"
    printed = moecheck(
        "gate", runs / "baseline", runs / "after", "--threshold", 2, "--noise", 0.25, exit_code=1
    )
    browser.open(gpus)
    assert (tile(browser, "Gate"), tile(browser, "Slowdowns")) == ("FAILED", "2")
    assert browser.texts("#gate summary .bad") == ["Slowdowns (2)"]
    (compared,) = re.findall(r"among (\d+) points with a baseline", " ".join(browser.texts(".tile")))
    assert f"Times compared: {compared} points" in " ".join(printed.split())
    assert "Gate: FAILED. Slowdowns (2)." in printed
    assert browser.texts(".ungated summary")[0].startswith("4 runs ")
    assert browser.texts("#gate a") == [BEFORE, AFTER]


def test_commits_are_the_only_links(browser: Browser, gpus: Path) -> None:
    browser.open(gpus)
    links = browser.run("return [...document.querySelectorAll('main a')].map((link) => link.href)")
    assert set(links) == {COMMITS + "1a2b3c4", COMMITS + AFTER}
    assert browser.texts(".slowdowns a") == [AFTER, BEFORE]
    ticks = "return Chart.getChart(document.querySelector('.point canvas')).scales.x.ticks"
    assert browser.run(ticks + ".flatMap((tick) => tick.label[0] ?? [])") == [BEFORE, AFTER]


def test_a_trend_shows_the_spread_of_its_samples(browser: Browser, gpus: Path) -> None:
    browser.open(gpus)
    assert "mxfp8 tokens=1 " in browser.texts(".point h3")[0]
    point = next(each for each in recorded("cuda-first")["results"] if "mxfp8 tokens=1 " in each["case"])
    samples = sorted(point["samples_us"])
    edges = """return Chart.getChart(document.querySelector('.point canvas')).data.datasets
        .filter((set) => !set.label && set.data.length).map((set) => set.data.at(-1).y)"""
    assert browser.run(edges) == pytest.approx([samples[2], samples[18]], rel=1e-3)
    assert "80% of the samples" in hover(browser, ".point", "median", -1)


def test_failures_stand_by_group_and_known_ones_by_reason(browser: Browser, gpus: Path) -> None:
    browser.open(gpus)
    [known, *rest] = [group["failures"] for group in recorded("vllm")["run"]["groups"]]
    sizes = rest + [group["failures"] for group in recorded("sglang")["run"]["groups"]]
    assert [int(text.split()[0]) for text in browser.texts("#failures .failure > summary .bad")] == sorted(
        sizes, key=lambda size: (size in rest, -size)
    )
    assert "Cause: routing" in browser.texts("#failures .cause")
    assert browser.texts("h1.bad") == [f"{sum(sizes)} new failures and 2 slowdowns"]
    assert browser.texts("#known summary > *") == [f"{known} failures", "vllm-layer/marlin", REASON]
    browser.click("#known summary")
    browser.click("#known .member summary")
    assert browser.texts("#known code")[0] in [each["diagnosis"]["replay"] for each in failures_in("vllm")]


def test_the_matrix_counts_each_kernels_failures_by_feature(browser: Browser, gpus: Path) -> None:
    browser.open(gpus, view="#backend=sglang-layer&scheme=bf16")
    cells = dict(
        zip(browser.texts("#kernels th"), browser.texts("#kernels tbody tr:first-child td"), strict=True)
    )
    failed = [
        each for each in failures_in("sglang") if each["scheme"] == "bf16" and "zero" in each["options"]
    ]
    assert cells["zero"].startswith(f"✕ {len(failed)}/")


def test_no_figure_mixes_the_two_gpus(browser: Browser, gpus: Path) -> None:
    browser.open(gpus, view="#words=qwen3")
    runs = [json.loads(H100_RUN.read_text()), recorded("cuda-first")]
    shares = [
        [each["floor_us"] / each["median_us"] for each in run["results"] if "qwen3" in each["case"]]
        for run in runs
    ]
    assert browser.texts(".tile b")[-2:] == [f"{geometric_mean(own):.0%}" for own in shares]
    for section in ("heat", "rooflines", "times"):
        assert ["H100" in text for text in browser.texts(f"#{section} h3")] == [True, False]


def test_the_heat_map_has_each_model_by_batch_size(browser: Browser, gpus: Path) -> None:
    browser.open(gpus, view="#device=NVIDIA+H200&words=qwen3")
    assert browser.texts("#heat .sort") == ["Model", "1", "16", "2,048"]
    assert browser.texts("#heat td.model")[0] == "qwen3-30b-a3b bf16"
    first = recorded("cuda-first")["results"][:3]
    assert browser.texts("#heat .cell b")[:3] == [
        f"{each['floor_us'] / each['median_us']:.0%}" for each in first
    ]
    choose(browser, "Measure", "change")
    assert browser.texts("#heat .cell[style*='heat-bad'] b") == ["+5.6%", "+4.2%"]


def test_a_failure_takes_the_place_of_its_time(browser: Browser, tmp_path: Path) -> None:
    check = recorded("sglang")
    timed = recorded("cuda-first")["results"][0]
    check["results"] = [failures_in("sglang")[0] | {key: timed[key] for key in ("case", "backend", "tactic")}]
    del check["run"]["groups"], check["results"][0]["failure"]["group"]
    browser.open(report(tmp_path, H200 / "cuda-first.json", write(tmp_path / "check", check)))
    assert browser.texts("#heat .cell b")[0] == "✕ fail"
    assert len(browser.texts("#times tbody tr")) == 11


def test_roofline_points_tell_models_apart(browser: Browser, gpus: Path) -> None:
    browser.open(gpus, view="#device=NVIDIA+H100+80GB+HBM3")
    script = """return Chart.getChart(document.querySelector('#rooflines canvas')).data.datasets
        .filter((set) => set.label).map((set) => [set.label.split(' ')[1], set.pointBorderColor])"""
    models, colours = zip(*set(map(tuple, browser.run(script))), strict=True)
    assert sorted(models) == browser.texts("#rooflines .colours > span")
    assert len(set(colours)) == len(models) == 3


def test_columns_sort_by_value_and_the_address_keeps_the_view(browser: Browser, gpus: Path) -> None:
    browser.open(gpus)
    choose(browser, "devices", "NVIDIA H100 80GB HBM3")
    choose(browser, "schemes", "bf16")
    browser.click("#times .sort", "Median")
    assert browser.texts("#times tbody td:nth-child(2)")[:2] == ["37.4 µs", "46.4 µs"]
    browser.click("#times .sort", "Median")
    slowest = browser.texts("#times tbody td:nth-child(2)")
    assert slowest[:2] == ["4.92 ms", "2.04 ms"]
    browser.click("nav a", "Times")

    browser.open(gpus, view=browser.run("return location.hash"))
    assert browser.texts("#times tbody td:nth-child(2)") == slowest
    assert browser.texts("#times th[aria-sort=descending]") == ["Median"]
    assert 0 <= browser.run("return document.getElementById('times').getBoundingClientRect().top") < 200
    browser.click("#clear")
    assert len(browser.texts("#times .card")) == 2
    browser.driver.back()
    browser.settle()
    assert tile(browser, "Passed") == "15"


def test_every_column_of_every_table_can_be_sorted(browser: Browser, gpus: Path) -> None:
    browser.open(gpus, view="#sort.results=Case")
    script = """return [...document.querySelectorAll('button.sort')]
        .map((button) => (button.click(), button.parentNode.ariaSort))"""
    orders = browser.run(script)
    assert len(orders) > 60 and set(orders) <= {"ascending", "descending"}


def test_an_address_that_names_nothing_says_so(browser: Browser, gpus: Path) -> None:
    browser.open(gpus, view="#backend=%3Cb%3Egone&sort.runs=nothing&compare=x&measure=constructor&section=y")
    assert browser.texts("select.active option:checked") == ["<b>gone"]
    assert browser.texts("h2")[0] == "No result matches the filters"


def test_the_page_compares_as_the_terminal_does(browser: Browser, compared: Path) -> None:
    printed = moecheck("compare", "cuda/auto", "best", "--in", H200 / "data-path.json")
    browser.open(compared)
    assert browser.texts("h2")[0] == "Compare"
    assert browser.texts("#compare .conclusion")[0] in printed
    times = printed.split("Times (8)\n")[1].splitlines()[1:9]
    assert browser.texts("#compare .points td:nth-child(2) b") == [line.split()[2] for line in times]
    choose(browser, "Comparison", "cuda/auto against cuda/many_tokens")
    assert browser.texts("#compare .points td.whole").count("within noise") >= 6


def test_results_of_the_first_release_open(browser: Browser, tmp_path: Path) -> None:
    samples = ROOT / "harness/tests/samples"
    baseline = ["--baseline", samples / "results-1-failures.json", "--known", samples / "known-1.json"]
    browser.open(report(tmp_path, *samples.glob("results-1-*.json"), *baseline))
    assert {"Gate", "Failures", "Known failures", "Times"} <= set(browser.texts("h2"))


@pytest.mark.parametrize(("width", "dark"), [(1360, False), (390, True)])
@pytest.mark.parametrize("page", ["gpus", "compared"])
def test_fits_its_window(
    browser: Browser, request: pytest.FixtureRequest, page: str, width: int, dark: bool
) -> None:
    assert_fits(browser, request.getfixturevalue(page), page, width, dark)
