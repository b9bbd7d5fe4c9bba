// The few functions of NVML that are needed; a minimal toolkit has no nvml.h. Each returns 0 on success.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <string>

#include "gpu_state.h"

namespace sensors {

class Nvml {
 public:
  // The library stays loaded, as it registers handlers for the process's exit.
  explicit Nvml(const std::string& pci_address)
      : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL)) {
    const bool found =
        call("nvmlInit_v2") && call("nvmlDeviceGetHandleByPciBusId_v2", pci_address.c_str(), &device_);
    if (!found) library_ = nullptr;
  }

  GpuState read() const {
    constexpr int kMultiprocessorClock = 1;
    constexpr int kMemoryClock = 2;
    // Heat, or a hardware slowdown. The power cap is left out: every large GEMM meets it, the ceilings' too.
    constexpr uint64_t kThrottled = 0x08 | 0x20 | 0x40 | 0x80;
    GpuState state;
    unsigned mhz = 0;
    uint64_t reasons = 0;
    if (call("nvmlDeviceGetClockInfo", device_, kMultiprocessorClock, &mhz)) state.clock_mhz = mhz;
    if (call("nvmlDeviceGetClockInfo", device_, kMemoryClock, &mhz)) state.memory_clock_mhz = mhz;
    if (call("nvmlDeviceGetCurrentClocksThrottleReasons", device_, &reasons))
      state.throttled = (reasons & kThrottled) != 0;
    return state;
  }

 private:
  template <class... Args>
  bool call(const char* name, Args... args) const {
    if (library_ == nullptr) return false;
    auto* function = reinterpret_cast<int (*)(Args...)>(dlsym(library_, name));
    return function != nullptr && function(args...) == 0;
  }

  void* library_;
  void* device_ = nullptr;
};

}  // namespace sensors
