// An open device, and owned memory on it.
#pragma once

#include <moecheck/backend.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../sensors/nvml.h"
#include "activation.h"
#include "kernels/lane_maps.h"

namespace hip_backend {

inline hipStream_t stream_of(void* handle) { return static_cast<hipStream_t>(handle); }

class DeviceMemory {
 public:
  DeviceMemory() = default;
  explicit DeviceMemory(size_t bytes);

  template <class T>
  T* get() const {
    return static_cast<T*>(memory_.get());
  }

 private:
  struct Free {
    void operator()(void* memory) const { static_cast<void>(hipFree(memory)); }
  };
  std::unique_ptr<void, Free> memory_;
};

class Device {
 public:
  // Throws Unsupported if there is no such device, or if no kernels were compiled for it.
  explicit Device(int index);

  void describe(const moecheck_reply* reply) const;
  int compute_units() const { return properties_.multiProcessorCount; }
  size_t cache_bytes() const;
  // Empty where the instructions are lane-wise code, which has those of both targets.
  std::optional<Target> matrix_cores() const { return matrix_cores_; }

  // Its tables stay on the device. The first use of a formula waits for the device, so it cannot be captured.
  Activation activation(const ActivationFormula& formula);
  void flush_cache(hipStream_t stream);
  sensors::GpuState state();

  std::string last_error;

 private:
  struct Tables {
    DeviceMemory gate;
    DeviceMemory up;
  };

  hipDeviceProp_t properties_{};
  std::string arch_;
  std::string pci_address_;
  std::optional<Target> matrix_cores_;
  std::map<ActivationFormula, Tables> tables_;
  DeviceMemory flush_memory_;
  std::optional<sensors::Nvml> nvml_;
};

}  // namespace hip_backend
