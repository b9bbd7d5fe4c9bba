"""Headless Chromium, kept off the network."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from sample_runs import ROOT
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait


def moecheck(*arguments: object, exit_code: int = 0) -> str:
    done = subprocess.run([ROOT / "build/moecheck", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done.stdout


def report(folder: Path, *arguments: object) -> Path:
    moecheck("report", *arguments, "--out", folder / "page")
    return folder / "page/report.html"


class Browser:
    def __init__(self) -> None:
        options = webdriver.ChromeOptions()
        options.ignore_local_proxy_environment_variables()
        options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
        # Chromium's sandbox does not start as root, and a container's /dev/shm is too small.
        for flag in ("headless=new", "no-sandbox", "disable-dev-shm-usage", "disable-gpu", "no-proxy-server"):
            options.add_argument(f"--{flag}")
        options.add_argument("--disable-background-networking")
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost")
        self.driver = webdriver.Chrome(service=Service(shutil.which("chromedriver")), options=options)

    def open(self, page: Path, width: int = 1360, dark: bool = False, view: str = "") -> None:
        self.driver.get("about:blank")
        self.requests()
        self.resize(width, 900)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
        self.driver.get(page.as_uri() + view)
        self.settle()

    def resize(self, width: int, height: int) -> None:
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def settle(self) -> None:
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def run(self, script: str, *arguments: object) -> Any:
        return self.driver.execute_script(script, *arguments)

    def texts(self, selector: str) -> list[str]:
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return list(self.run(script, selector))

    def click(self, selector: str, text: str = "") -> None:
        """Clicks the first such element whose text starts so."""
        found = self.driver.find_elements(By.CSS_SELECTOR, selector)
        target = next(each for each in found if each.get_property("textContent").startswith(text))
        self.run("arguments[0].scrollIntoView({block: 'center'})", target)
        target.click()
        self.settle()

    def errors(self) -> list[str]:
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def requests(self) -> list[str]:
        """The addresses that were asked for since the last call, but for data: ones."""
        events = [json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance")]
        sent = [
            each["params"]["request"]["url"]
            for each in events
            if each["method"] == "Network.requestWillBeSent"
        ]
        return [url for url in sent if not url.startswith("data:")]

    def screenshot(self, file: Path) -> None:
        self.resize(*self.run("return [innerWidth, document.documentElement.scrollHeight]"))
        self.settle()
        self.driver.save_screenshot(str(file))


def tile(browser: Browser, name: str) -> str:
    return browser.driver.find_element(By.XPATH, f"//*[@class='tile'][text()='{name}']/b").text


def choose(browser: Browser, label: str, value: str) -> None:
    options = browser.driver.find_elements(By.CSS_SELECTOR, f"select[aria-label='{label}'] option")
    next(option for option in options if option.get_property("value") == value).click()


def hover(browser: Browser, selector: str, label: str, index: int) -> str:
    """Moves the mouse to a point of a chart, and returns the tooltip."""
    canvas = browser.driver.find_element(By.CSS_SELECTOR, f"{selector} .chart canvas")
    browser.run("arguments[0].scrollIntoView({block: 'center'})", canvas)
    x, y = browser.run(
        """const [canvas, label, index] = arguments, chart = Chart.getChart(canvas);
        const place = chart.data.datasets.findIndex((set) => set.label === label);
        const point = chart.getDatasetMeta(place).data.at(index);
        const box = canvas.getBoundingClientRect();
        return [box.left + point.x, box.top + point.y];""",
        *(canvas, label, index),
    )
    actions = ActionChains(browser.driver, duration=0)
    actions.w3c_actions.pointer_action.move_to_location(round(x), round(y))
    actions.perform()
    read = "const {opacity, title, beforeBody} = Chart.getChart(arguments[0]).tooltip;"
    read += "return opacity && [...title, ...beforeBody].join(' ')"
    return str(WebDriverWait(browser.driver, 60).until(lambda _: browser.run(read, canvas)))


def assert_fits(browser: Browser, page: Path, name: str, width: int, dark: bool) -> None:
    """With $MOECHECK_SCREENSHOTS, a picture of the page is left in that folder."""
    browser.open(page, width, dark)
    assert browser.run("return document.documentElement.scrollWidth <= innerWidth")
    assert browser.run("return getComputedStyle(document.body).color.match(/\\d+/)[0] > 128") == dark
    areas = browser.run(
        "return Object.values(Chart.instances).map(({chartArea}) => chartArea.width * chartArea.height)"
    )
    assert min(areas) > 200 * 120
    if folder := os.environ.get("MOECHECK_SCREENSHOTS"):
        browser.screenshot(Path(folder) / f"{name}-{width}-{'dark' if dark else 'light'}.png")
