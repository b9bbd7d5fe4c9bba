"""Which device a result is recorded for, and in which state."""

import subprocess
from pathlib import Path

import pytest
from conftest import case
from fake_device import HARDWARE, MILLISECONDS_PER_CALL

HERE = Path(__file__).parent
H100 = "NVIDIA H100 80GB HBM3"
POWER_CAP, HEAT = "0x04", "0x20"


@pytest.fixture
def hardware(tmp_path):
    (tmp_path / "hardware.json").write_text(HARDWARE.replace("Acme X1", H100))
    return "--hardware", tmp_path / "hardware.json"


def test_a_plain_function_is_recorded_on_the_gpu_that_it_used(moecheck_cli):
    def check(function):
        run = moecheck_cli("check", f"python:{HERE / 'fake_hopper.py'}:{function}", "--no-properties", case())
        assert run.column("status") == ["pass"], run.text
        return run

    moved = check("moves")
    assert moved.column("device") == [H100]
    assert [device["arch"] for device in moved.about["devices"] if device["name"] == H100] == ["sm_90"]
    assert check("stays").column("device") != [H100]


@pytest.mark.parametrize(("reasons", "throttled"), [(POWER_CAP, False), (HEAT, True)])
def test_bench_reports_throttling_and_both_clocks(moecheck_cli, tmp_path, hardware, reasons, throttled):
    subprocess.run(
        ["cc", "-shared", "-fPIC", HERE / "fake_nvml.c", "-o", tmp_path / "libnvidia-ml.so.1"], check=True
    )
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_NVML_REASONS": reasons}
    backend = f"python:{HERE / 'fake_hopper.py'}:moves"
    run = moecheck_cli("bench", backend, "--samples", "5", *hardware, case(), environment=environment)
    (point,) = run.results
    assert (point["clock_mhz"], point["memory_clock_mhz"]) == (1980, 2619), run.text
    assert point.get("throttled", False) == throttled
    assert (point["median_us"], point["cold_cache"]) == (1000 * MILLISECONDS_PER_CALL, True)


def test_an_amd_gpus_state_comes_from_its_drivers_files(tmp_path):
    from moecheck._worker.sensors import read_amdgpu

    assert read_amdgpu(tmp_path) == {}
    folder = tmp_path / "hwmon/hwmon3"
    folder.mkdir(parents=True)
    files = {"freq1_input": 2_100_000_000, "freq2_input": 1_300_000_000, "temp2_crit": 100_000}
    for name, value in {**files, "temp2_input": 99_000, "temp3_input": 70_000, "temp3_crit": 94_000}.items():
        (folder / name).write_text(f"{value}\n")
    assert read_amdgpu(tmp_path) == {"clock_mhz": 2100, "memory_clock_mhz": 1300, "throttled": False}
    (folder / "temp2_input").write_text("100000\n")
    assert read_amdgpu(tmp_path)["throttled"]


def test_a_result_that_is_remembered_between_samples_fails(moecheck_cli, tmp_path):
    (tmp_path / "hardware.json").write_text(HARDWARE)
    run = moecheck_cli(
        "bench", "remembers", "--samples", "5", "--hardware", tmp_path / "hardware.json", case()
    )
    assert run.column("status") == ["fail"], run.text
