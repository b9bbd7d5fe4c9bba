"""The dashboard in Chromium."""

import json
from pathlib import Path

import pytest
from browser import Browser, assert_fits, choose, hover, moecheck, report, tile
from sample_runs import H100_RUN, ROOT, write, write_nights
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

HOSTILE = "</script><img src=x onerror='window.hacked=1'><!--<script>\"${a}{b}\\u003c&amp;\u2028" + "w" * 90
STORED = json.loads(H100_RUN.read_text())


@pytest.fixture(scope="session")
def real(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The stored H100 run, and the cpu backend and a faulty one as they run here."""
    folder = tmp_path_factory.mktemp("real")
    layer = ["bf16 experts=16 top_k=4 hidden=512 intermediate=256", "--tokens", "1,16,128", "--threads", 1]
    moecheck("bench", "--backend", "cpu", *layer, "--samples", 5, "--out", folder / "bench")
    schemes = ["--scheme", "bf16,fp8_block,mxfp4,int8", "--threads", 1]
    moecheck("check", "--backend", "cpu", "bf16", "bf16 data=lattice", *schemes, "--out", folder / "check")
    faulty = ["--backend", "faulty", "--tactic", "gate-up-swapped,last-row-dropped", "--shrink", 2]
    moecheck(
        "check",
        *faulty,
        "bf16 experts=2 top_k=2 tokens=300",
        "--threads",
        1,
        "--out",
        folder / "faulty",
        exit_code=1,
    )
    return report(folder, H100_RUN, folder)


@pytest.fixture(scope="session")
def year(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("year")
    return report(folder, write_nights(folder / "nights", nights=365, backends=10, samples=5))


@pytest.fixture(scope="session")
def nights(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("nights")
    return report(folder, write_nights(folder / "nights", nights=60, backends=3, samples=15))


@pytest.fixture(scope="session")
def calculated(tmp_path_factory: pytest.TempPathFactory) -> Path:
    axes = ["--scheme", "fp8_block,mxfp4", "--tokens", "1,128,8192,32768"]
    return report(tmp_path_factory.mktemp("calculated"), "--arch", "gfx950", "--model", "deepseek-v3", *axes)


def roofs(browser: Browser) -> list[tuple[bool, float]]:
    """Whether each line of the first roofline is dashed, and its peak."""
    script = """return Chart.getChart(document.querySelector('#rooflines canvas')).data.datasets
        .filter((set) => !set.label).map((set) => [Boolean(set.borderDash), Math.round(set.data.at(-1).y)])"""
    return sorted(map(tuple, browser.run(script)))


def test_the_h100_stands_under_its_measured_and_rated_roofs(browser: Browser, real: Path) -> None:
    browser.open(real)
    peaks = STORED["run"]["devices"][0]["peaks"]
    measured = [(False, round(peaks[name]["value"] / 1e12)) for name in ("bf16", "fp8")]
    assert roofs(browser) == [*measured, (True, 989), (True, 1979)]
    sources = browser.texts("#rooflines .card:first-of-type li")
    assert "data sheet: H100 SXM" in sources
    assert peaks["bf16"]["source"] in sources
    assert "tokens=8192" in hover(browser, "#times", "cuda/auto", -1)
    first = STORED["results"][0]
    tip = hover(browser, "#rooflines", "cuda/auto qwen3-30b-a3b bf16 route=logits", 0)
    assert "qwen3-30b-a3b bf16 route=logits tokens=1 " in tip
    assert f"{first['median_us']:.3g} µs, {first['floor_us'] / first['median_us']:.0%} of roofline" in tip


@pytest.mark.parametrize(
    "file", sorted((ROOT / "backends/cuda/baselines").glob("*.json")), ids=lambda file: file.stem
)
def test_a_recorded_gpu_run_is_shown_whole(browser: Browser, tmp_path: Path, file: Path) -> None:
    results = json.loads(file.read_text())["results"]
    browser.open(report(tmp_path, file))
    assert tile(browser, "Passed") == f"{sum(result['status'] == 'pass' for result in results):,}"
    plotted = """return [...document.querySelectorAll('#rooflines .chart canvas')]
        .flatMap((canvas) => Chart.getChart(canvas).data.datasets.filter((set) => set.label))
        .flatMap((set) => set.data.map((point) => point.y))"""
    rates = [result["flops"] / result["median_us"] / 1e6 for result in results if result.get("flops")]
    assert sorted(browser.run(plotted)) == pytest.approx(sorted(rates), rel=1e-4)
    assert bool(browser.texts(".stages")) == any("stages" in result for result in results)


def test_a_failed_cell_leads_to_its_diagnosis(browser: Browser, real: Path) -> None:
    browser.open(real)
    results = json.loads((real.parents[1] / "faulty/results.json").read_text())["results"]
    assert browser.texts("h1.bad") == [f"{len(results)} failures"]
    browser.driver.find_element(By.CSS_SELECTOR, ".cell.bad").click()
    assert (tile(browser, "Passed"), tile(browser, "Failed")) == ("0", str(len(results)))
    assert sorted(browser.texts("#failures code")) == sorted(each["diagnosis"]["replay"] for each in results)
    painted = browser.run(
        """const canvas = document.querySelector('.error-map');
        const {data} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
        return [...data].filter((_, i) => i % 4 === 3).map((alpha) => alpha > 0)"""
    )
    assert painted == [cell != "0" for cell in "".join(results[0]["diagnosis"]["error_map"]["cells"])]


def test_filters_narrow_every_section_and_clear_again(browser: Browser, real: Path) -> None:
    browser.open(real)
    everything = tile(browser, "Passed")
    choose(browser, "architectures", "sm_90")
    choose(browser, "schemes", "fp8_block")
    assert tile(browser, "Passed") == "15"
    assert (len(browser.texts("#rooflines .card")), browser.texts("#failures")) == (1, [])
    browser.driver.find_element(By.CSS_SELECTOR, "input[type=search]").send_keys("TOKENS=1 qwen3")
    WebDriverWait(browser.driver, 60).until(lambda _: len(browser.texts("#times tbody tr")) == 1)
    browser.driver.find_element(By.ID, "clear").click()
    assert tile(browser, "Passed") == everything
    assert browser.run("return Object.keys(Chart.instances).length") == len(browser.texts(".chart"))


def test_a_year_shows_the_planted_slowdowns_and_no_other(browser: Browser, year: Path) -> None:
    browser.open(year)
    assert browser.texts("h1.bad") == ["15 slowdowns"]
    assert tile(browser, "Slowdowns") == "15"
    assert browser.texts(".slowdowns tbody .badge") == ["new", "recovered"]
    assert browser.texts(".slowdowns tbody td:nth-child(3)") == ["15", "30"]
    assert "sample-0 1.0 → 1.1" in browser.texts(".slowdowns tbody tr")[0]
    assert "15 slowdowns" in hover(browser, "#trends", "slowdown", 0)
    assert "Slower: +1" in hover(browser, ".point", "slower", 0)
    browser.run("document.querySelectorAll('.slowdowns button.plain')[1].click()")
    assert "sample-1 on" in browser.texts(".point h3")[0]
    assert browser.run("return document.querySelectorAll('*').length") < 5000


def test_backends_stand_side_by_side_with_their_stages(browser: Browser, nights: Path) -> None:
    browser.open(nights)
    assert browser.texts("#times th .whole") == ["sample-0", "sample-1"]
    assert browser.texts("#times h3")[0] == "AMD Instinct MI300X sample-2"
    assert len(browser.texts("#times tbody tr")) == 2 * 10
    browser.run("document.querySelector('#times .more').click()")
    assert len(browser.texts("#times tbody tr")) == 30 + 10
    widths = browser.run(
        "return [...document.querySelector('.stages').children].map((part) => part.offsetWidth)"
    )
    assert widths[2] / sum(widths) == pytest.approx(0.56 / 1.03, abs=0.01)
    assert "incomplete" in browser.run("return [...document.querySelectorAll('.strip .warn')][0].title")


def test_a_lower_bound_is_no_roof(browser: Browser, tmp_path: Path) -> None:
    run = json.loads(H100_RUN.read_text())
    device = run["run"]["devices"][0]
    device |= {"compute_units": 131}
    device["peaks"]["fp8"] = {"value": 7e14, "source": "mma.sync", "lower_bound": True}
    for result in run["results"]:
        result["floor_us"] = None
    browser.open(report(tmp_path, write(tmp_path / "run", run)))
    assert roofs(browser) == [(False, round(device["peaks"]["bf16"]["value"] / 1e12))]
    assert "≥ 700" in browser.texts(".ceilings")[0]
    assert "It has 131 compute units, and H100 SXM has 132." in browser.texts(".ceilings")[0]
    browser.click("#times .more")
    assert browser.texts("#times .muted").count("no floor") == 15


def test_calculated_floors_say_so(browser: Browser, calculated: Path) -> None:
    browser.open(calculated)
    assert browser.texts("h1") == ["Calculated floors: nothing was run"]
    assert browser.texts("#calculated h3") == ["gfx950 · MI350X calculated", "gfx950 · MI355X calculated"]
    assert "Calculated floor" in hover(browser, "#calculated", "mxfp4", 0)


@pytest.mark.parametrize("name", [HOSTILE, "__proto__"], ids=["markup", "prototype"])
def test_names_stay_text(browser: Browser, tmp_path: Path, name: str) -> None:
    names = dict.fromkeys(["case", "backend", "tactic", "device", "scheme", "profile", "message"], name)
    ceiling = {"value": 1e12, "source": name}
    device = {"name": name, "arch": name, "driver": name, "bandwidth": ceiling, "peaks": {name: ceiling}}
    diagnosis = dict.fromkeys(["stage", "extent", "example", "pattern", "shrunk_case", "replay"], name)
    diagnosis["error_map"] = {"rows": 1, "cols": 1, "cells": ["9"]}
    for night, us in enumerate([10, 20]):
        timed = STORED["results"][0] | names | {"number_type": name, "median_us": us, "samples_us": [us] * 5}
        timed |= {"timer": name, "stages": [{"stage": name, "median_us": us}]}
        failed = {key: value for key, value in timed.items() if key != "median_us"}
        failed |= {"case": name + "!", "order": 1, "status": "fail", "diagnosis": diagnosis}
        run = STORED["run"] | dict.fromkeys(["version", "command", "label", "host", "suite"], name)
        run |= {"started": f"2025-01-0{night + 1}T00:00:00Z", "unmet": [name], "devices": [device]}
        run["backends"] = [{"name": name, "version": f"{name}{night}", "device": name}]
        write(tmp_path / str(night), {"format": 1, "run": run, "results": [timed, failed]})
    gate = ["--baseline", tmp_path / "0", "--commit-url", "https://example.invalid/commit/"]
    browser.open(report(tmp_path, tmp_path, *gate), width=390)
    assert name in browser.texts("#gate")[0] and name in browser.texts("#compare")[0]
    assert browser.texts("a[href^='http']") == []
    choose(browser, "backends", name)
    browser.open(tmp_path / "page/report.html", 390, view=browser.run("return location.hash"))
    assert browser.run("return document.querySelector('select.active').value") == name
    browser.click("#known .badge")
    browser.click("#known .member .badge")
    assert browser.texts("#known code") == [name]
    assert browser.texts(".matrix tbody th") == [name]
    assert name[:20] in hover(browser, ".point", "median", 0)
    assert browser.run("return [window.hacked, document.images.length, document.scripts.length]") == [
        None,
        0,
        3,
    ]
    assert browser.run("return document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize(("width", "dark"), [(1360, False), (390, True)])
@pytest.mark.parametrize("page", ["real", "nights", "calculated"])
def test_fits_its_window(
    browser: Browser, request: pytest.FixtureRequest, page: str, width: int, dark: bool
) -> None:
    assert_fits(browser, request.getfixturevalue(page), page, width, dark)


def test_a_frameworks_kernels_stand_by_scheme_and_feature(
    browser: Browser, real: Path, tmp_path: Path
) -> None:
    browser.open(real)
    assert browser.texts("#kernels") == []
    for name in ("bench", "faulty"):
        stored = json.loads((real.parents[1] / name / "results.json").read_text())
        for result in stored["results"]:
            result["implementation"] = HOSTILE if name == "faulty" else "PlainExperts"
        (tmp_path / name).mkdir()
        (tmp_path / name / "results.json").write_text(json.dumps(stored))
    browser.open(report(tmp_path, tmp_path / "bench", tmp_path / "faulty"))
    assert browser.texts("#kernels .kernel small")[0] == "PlainExperts"
    assert browser.texts("#kernels .badge") == ["✓ 3"] * 2 + ["✕ 1/1"] * 4
    assert len(browser.texts("#kernels .meter")) == 1
    browser.driver.find_element(By.CSS_SELECTOR, "#kernels .badge.bad").click()
    assert (tile(browser, "Passed"), tile(browser, "Failed")) == ("0", "1")
