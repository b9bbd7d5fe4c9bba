#pragma once

#include <vector>

#include "harness/backend/worker/device.h"

namespace moecheck {

// New buffers of many sizes, which the backend never sees. One may get memory that a graph still points to.
class Canaries {
 public:
  explicit Canaries(const PluginDevice& device);

  bool intact() const { return device_->transfer(expected_); }

 private:
  const PluginDevice* device_;
  std::vector<DeviceHandle> buffers_;
  Spans expected_;
};

}  // namespace moecheck
