"""Made-up nights for the tests and the benchmark. They vary the stored H100 run; no device gave them."""

import datetime
import json
import random
from pathlib import Path
from typing import Any

Document = dict[str, Any]

ROOT = Path(__file__).resolve().parents[3]
H100_RUN = ROOT / "reports/tests/h100-grid.json"
OTHER_DEVICE = {
    "name": "AMD Instinct MI300X",
    "arch": "gfx942:sramecc+:xnack-",
    "driver": "made up",
    "compute_units": 304,
    "accelerator": True,
}
STAGES = {"routing": 0.06, "x_quant": 0.04, "gemm1": 0.56, "gemm2": 0.3, "out": 0.07}


def write(folder: Path, document: Document) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(document))
    return folder


def _timed(template: Document, median: float, samples: int, noise: random.Random) -> Document:
    times = [round(median * (0.997 + 0.006 * noise.random()), 3) for _ in range(samples)]
    return template | {
        "median_us": sorted(times)[samples // 2],
        "samples_us": times,
        "stages": [{"stage": name, "median_us": round(share * median, 3)} for name, share in STAGES.items()],
    }


def write_nights(folder: Path, nights: int, backends: int, samples: int) -> Path:
    """Each backend has 30 points; every third is on a second device.

    `sample-0` is 12% slower in block FP8 on the last night. `sample-1` is 8% slower for five nights from the
    middle one, and gets 10% faster after a quarter of them. The night after the middle is cut short.
    """
    stored = json.loads(H100_RUN.read_text())
    h100 = stored["run"]["devices"][0]
    noise = random.Random(0)
    for night in range(nights):
        records, results = [], []
        for index in range(backends):
            device = OTHER_DEVICE if index % 3 == 2 else h100
            broken = index == 0 and night == nights - 1
            version = "1.1" if broken else "1.0"
            records.append({"name": f"sample-{index}", "version": version, "device": device["name"]})
            for point in stored["results"]:
                factor = (1 + 0.2 * index) * noise.gauss(1, 0.003)
                factor *= 1.12 if broken and point["scheme"] == "fp8_block" else 1
                factor *= 1.08 if index == 1 and 0 <= night - nights // 2 < 5 else 1
                factor *= 0.9 if index == 1 and night >= nights // 4 else 1
                template = point | {
                    "backend": f"sample-{index}",
                    "tactic": "default",
                    "device": device["name"],
                }
                template |= {"order": len(results)} | ({} if device is h100 else {"floor_us": None})
                results.append(_timed(template, point["median_us"] * factor, samples, noise))
        day = datetime.date(2025, 1, 1) + datetime.timedelta(days=night)
        run = stored["run"] | {
            "kind": "bench",
            "started": f"{day}T02:00:00Z",
            "label": f"{noise.getrandbits(28):07x}",
            "complete": night != nights // 2 + 1,
            "backends": records,
            "devices": [h100, OTHER_DEVICE],
        }
        write(folder / str(day), {"format": 1, "run": run, "results": results})
    return folder
