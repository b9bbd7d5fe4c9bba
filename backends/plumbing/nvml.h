// The few functions of NVML that are needed; a minimal toolkit has no nvml.h. Each returns 0 on success.
#pragma once

#include <cstdint>
#include <string>

#include "gpu_state.h"
#include "shared_library.h"

namespace plumbing {

class Nvml {
 public:
  explicit Nvml(const std::string& pci_address)
      : found_(call("nvmlInit_v2") &&
               call("nvmlDeviceGetHandleByPciBusId_v2", pci_address.c_str(), &device_)) {}

  GpuState read() const {
    constexpr int kMultiprocessorClock = 1;
    constexpr int kMemoryClock = 2;
    // Heat, or a hardware slowdown. The power cap is left out: every large GEMM meets it, the ceilings' too.
    constexpr uint64_t kThrottled = 0x08 | 0x20 | 0x40 | 0x80;
    GpuState state;
    if (!found_) return state;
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
    auto* function = library_.find<int(Args...)>(name);
    return function != nullptr && function(args...) == 0;
  }

  SharedLibrary library_{"libnvidia-ml.so.1"};
  void* device_ = nullptr;
  bool found_;
};

}  // namespace plumbing
