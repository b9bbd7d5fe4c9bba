"""A GPU's clocks, and whether it is throttled. backends/plumbing has the twin for C backends."""

import contextlib
import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moecheck._worker.protocol import Fields

_NVML_CLOCKS = {"clock_mhz": 1, "memory_clock_mhz": 2}
# Heat, or a hardware slowdown. The power cap is left out: every large GEMM meets it, the ceilings' too.
_NVML_THROTTLED = 0x08 | 0x20 | 0x40 | 0x80
_AMDGPU_CLOCKS = {"clock_mhz": "freq1_input", "memory_clock_mhz": "freq2_input"}
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def sensors_of(arch: str, index: int, properties: Any) -> Callable[[], Fields]:
    """Returns the function that reads them. It leaves out what the driver does not tell."""
    with contextlib.suppress(OSError, AttributeError):  # the library or its function is missing
        if arch.startswith("sm_"):
            return _nvml(_pci_address(properties, index, "libcuda.so.1", "cuDeviceGetPCIBusId"))
        if arch.startswith("gfx"):
            address = _pci_address(properties, index, "libamdhip64.so", "hipDeviceGetPCIBusId")
            return lambda: read_amdgpu(_PCI_DEVICES / address)
    return dict


def read_amdgpu(device: Path) -> Fields:
    """Reads the driver's files. The GPU slows down when a sensor reaches its critical temperature."""
    fields: Fields = {}
    for folder in device.glob("hwmon/hwmon*"):
        for key, name in _AMDGPU_CLOCKS.items():
            if hertz := _number_in(folder / name):
                fields[key] = hertz / 1e6
        for sensor in ("temp1", "temp2", "temp3"):
            present, critical = (_number_in(folder / f"{sensor}_{kind}") for kind in ("input", "crit"))
            if present and critical:
                fields["throttled"] = fields.get("throttled", False) or present >= critical
    return fields


def _number_in(file: Path) -> int:
    try:
        return int(file.read_text())
    except (OSError, ValueError):
        return 0


def _pci_address(properties: Any, index: int, library: str, function: str) -> str:
    """The drivers number all GPUs, and torch only the visible ones, so an index would name another."""
    if hasattr(properties, "pci_bus_id"):
        return f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    address = ctypes.create_string_buffer(32)
    getattr(ctypes.CDLL(library), function)(address, len(address), index)
    return address.value.decode().lower()


def _nvml(address: str) -> Callable[[], Fields]:
    nvml, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByPciBusId_v2(address.encode(), ctypes.byref(device)):
        return dict
    get_clock, get_reasons = nvml.nvmlDeviceGetClockInfo, nvml.nvmlDeviceGetCurrentClocksThrottleReasons

    def read() -> Fields:
        fields: Fields = {}
        mhz, reasons = ctypes.c_uint(), ctypes.c_uint64()
        for key, clock in _NVML_CLOCKS.items():
            if get_clock(device, clock, ctypes.byref(mhz)) == 0:
                fields[key] = float(mhz.value)
        if get_reasons(device, ctypes.byref(reasons)) == 0:
            fields["throttled"] = bool(reasons.value & _NVML_THROTTLED)
        return fields

    return read
