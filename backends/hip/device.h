// The open device, and what the backend keeps on it between calls.
#pragma once

#include <map>

#include "../plumbing/device.h"
#include "activation.h"
#include "kernels/lane_maps.h"

namespace hip_backend {

using plumbing::allocate_device_memory;
using plumbing::DeviceMemory;

class Device : public plumbing::BasicDevice<hipDeviceProp_t, kHasMatrixCores> {
 public:
  // Throws Unsupported if there is no such device, or if no kernels were compiled for it.
  explicit Device(int index);

  void describe(const moecheck_reply* reply) const;
  void put_ceilings(const moecheck_reply* reply) const;
  size_t cache_bytes() const;
  // Empty where the instructions are lane-wise code, which has those of both targets.
  std::optional<Target> matrix_cores() const { return matrix_cores_; }

  // Its tables stay on the device. The first use of a formula waits for the device, so it cannot be captured.
  Activation activation(const ActivationFormula& formula);
  void flush_cache(hipStream_t stream);

 private:
  struct Tables {
    DeviceMemory gate;
    DeviceMemory up;
  };

  std::string arch_;
  std::optional<Target> matrix_cores_;
  std::map<ActivationFormula, Tables> tables_;
  DeviceMemory flush_memory_;
};

}  // namespace hip_backend
