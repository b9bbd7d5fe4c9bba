#pragma once

#include <optional>

#include "harness/backend/worker/device.h"

namespace moecheck {

// Keeps the default stream busy, so that what a backend queues there comes too late for its results.
class HoldUp {
 public:
  // A brief one is sized for a call of `brief_for` bytes. Only a device with events gets one, since only it
  // can tell whether that was enough.
  HoldUp(const PluginDevice& device, std::optional<int64_t> brief_for);

  // Call it once the results have been read. Waits for the default stream, and returns false if a brief
  // hold-up may have ended before that.
  bool end() const;

 private:
  const PluginDevice* device_;
  // Events on the default stream, for a brief one.
  DeviceHandle start_;
  DeviceHandle stop_;
};

}  // namespace moecheck
