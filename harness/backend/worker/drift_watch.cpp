#include "harness/backend/worker/drift_watch.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "harness/backend/protocol/row_distance.h"
#include "reference/formats/convert.h"

namespace moecheck {

DriftWatch::DriftWatch(const PluginDevice& device, const Buffer& out, const Mapping& frame, int64_t edge_rows)
    : device_(&device),
      region_(out.region()),
      expected_(Tensor::from_bytes(region_.type.dtype, region_.type.shape,
                                   {frame.at(region_.offset), static_cast<size_t>(region_.bytes)})),
      farthest_(expected_),
      first_row_(std::min(edge_rows, expected_.dim(0))),
      end_row_(std::max(first_row_, expected_.dim(0) - edge_rows)),
      rows_on_device_(out.data() + expected_.slice(0, first_row_).bytes().size()) {
  const std::span<const std::byte> rows = expected_.slice(first_row_, end_row_).bytes();
  if (!device.can_compare() || rows.empty()) return;
  expected_on_device_ = device.allocate(rows.size());
  device.upload(expected_on_device_.get(), rows.data(), rows.size());
}

void DriftWatch::note() {
  double& distance = distances_.emplace_back();
  const size_t bytes = expected_.slice(first_row_, end_row_).bytes().size();
  if (expected_on_device_ && device_->equal(rows_on_device_, expected_on_device_.get(), bytes)) return;
  Tensor actual = expected_.clone();
  device_->download(actual.slice(first_row_, end_row_).mutable_bytes().data(), rows_on_device_, bytes);
  if (actual == expected_) return;
  for (int64_t row = first_row_; row < end_row_; ++row) {
    if (actual[row] == expected_[row]) continue;
    // A row of padding may hold anything.
    const std::vector<float> expected = to_floats(expected_[row]);
    if (std::ranges::all_of(expected, [](float value) { return std::isfinite(value); }))
      distance = std::max(distance, row_distance(expected, to_floats(actual[row])));
  }
  if (distance <= largest_distance_) return;
  largest_distance_ = distance;
  farthest_ = std::move(actual);
}

Reply DriftWatch::report(const Mapping& frame) const {
  std::ranges::copy(farthest_.bytes(), frame.at(region_.offset));
  Reply reply{.samples = distances_};
  std::ranges::replace(reply.samples, HUGE_VAL, -1.0);
  return reply;
}

}  // namespace moecheck
