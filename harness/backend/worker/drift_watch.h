#pragma once

#include "harness/backend/worker/buffer.h"

namespace moecheck {

// Compares a layer's `out`, call after call, with the one that the frame holds at first.
class DriftWatch {
 public:
  // `edge_rows` at each end are left out.
  DriftWatch(const PluginDevice& device, const Buffer& out, const Mapping& frame, int64_t edge_rows);

  // After a call. Only one whose bits differ is copied from a device that can compare.
  void note();
  // Puts the farthest call's rows in the frame. The samples are the calls' distances.
  Reply report(const Mapping& frame) const;

 private:
  const PluginDevice* device_;
  Region region_;
  Tensor expected_;
  Tensor farthest_;
  int64_t first_row_;
  int64_t end_row_;
  const std::byte* rows_on_device_;
  DeviceHandle expected_on_device_;
  double largest_distance_ = 0;
  std::vector<double> distances_;
};

}  // namespace moecheck
