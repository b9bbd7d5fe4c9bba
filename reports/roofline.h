// The least time that a device could take, and the plot of measured times against it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reports/result.h"

namespace moecheck {

// The first of `number_types` that the device has a peak for, or else the first of all.
std::string multiplying_type(const Device& device, const std::vector<std::string>& number_types);

// The largest of flops / peak, bytes / bandwidth and link_bytes / link. Nothing when the peak or the
// bandwidth is unknown, or only a lower bound. Without the link's rate the floor leaves the link out, and is
// still a floor.
std::optional<double> floor_us(const Device& device, const Measurement& work);

// The floor, if the measured time is so far under it that the call cannot have done its work. Only ceilings
// that no kernel can pass count: memory's does not with a warm cache.
std::optional<double> undercut_floor_us(const Device& device, const Measurement& work);

// Which ceiling gives the floor: "memory", "link" or the number type. Empty if there is no floor.
std::string limit_of(const Device& device, const Measurement& work);

struct CalculatedPoint {
  std::string case_line;
  std::string scheme;
  Measurement work;  // with a floor, and no time
};

// Of a device on which nothing ran.
struct CalculatedFloors {
  Device device;
  std::string note;
  std::vector<CalculatedPoint> points;
};

// A standalone SVG of the run's timed results on that device; empty if it has none, or no ceilings.
std::string roofline_svg(const StoredRun& run, const Device& device);

}  // namespace moecheck
