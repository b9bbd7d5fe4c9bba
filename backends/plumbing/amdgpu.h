// An AMD GPU's sensors, from the hwmon files of Linux's amdgpu driver.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include "gpu_state.h"

namespace plumbing {

// `device` is its folder in /sys/bus/pci/devices.
inline GpuState read_amdgpu(const std::filesystem::path& device) {
  GpuState state;
  std::error_code missing;
  for (const auto& folder : std::filesystem::directory_iterator(device / "hwmon", missing)) {
    const auto number = [&](const std::string& name) {
      int64_t value = 0;
      std::ifstream(folder.path() / name) >> value;
      return static_cast<double>(value);
    };
    if (const double hertz = number("freq1_input"); hertz > 0) state.clock_mhz = hertz / 1e6;
    if (const double hertz = number("freq2_input"); hertz > 0) state.memory_clock_mhz = hertz / 1e6;
    // The edge, the hot spot and the memory. The GPU slows down when one reaches its critical temperature.
    for (const std::string sensor : {"temp1", "temp2", "temp3"}) {
      const double present = number(sensor + "_input");
      const double critical = number(sensor + "_crit");
      if (present > 0 && critical > 0)
        state.throttled = state.throttled.value_or(false) || present >= critical;
    }
  }
  return state;
}

}  // namespace plumbing
