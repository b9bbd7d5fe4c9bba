"""How long a year of 300 points takes to build, to open and to filter. Needs ci/browser's packages."""

import resource
import statistics
import tempfile
import time
from pathlib import Path

from browser import Browser, moecheck
from sample_runs import write_nights

REPEATS = 3
# Ends when the frame after the change has been drawn.
FILTER = """const done = arguments[1], start = performance.now();
narrowTo({scheme: arguments[0]});
requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));"""


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(folder: Path) -> None:
    nights = write_nights(folder / "nights", nights=365, backends=10, samples=100)
    print(f"runs: {sum(file.stat().st_size for file in nights.rglob('*.json')) / 1e6:.0f} MB")
    for _ in range(REPEATS):
        wall, processor = time.monotonic(), processor_seconds()
        moecheck("report", nights, "--out", folder)
        print(f"build: {time.monotonic() - wall:.1f} s, with {processor_seconds() - processor:.1f} s of CPU")
    print(f"memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3:.0f} MB")
    page = folder / "report.html"
    print(f"page: {page.stat().st_size / 1e6:.1f} MB")
    browser = Browser()
    try:
        opened = []
        for _ in range(REPEATS):
            browser.open(page)
            opened.append(browser.run("return performance.now()"))
        filtered = [browser.driver.execute_async_script(FILTER, scheme) for scheme in ["bf16", ""] * REPEATS]
        print(f"open: {statistics.median(opened):.0f} ms; filter: {statistics.median(filtered):.0f} ms")
    finally:
        browser.driver.quit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        measure(Path(temporary))
