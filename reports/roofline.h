// The least time that a device could take, and the plot of measured times against it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reports/result.h"

namespace moecheck {

// The first of `number_types` that the device has a peak for; empty if none.
std::string multiplying_type(const Device& device, const std::vector<std::string>& number_types);

// The larger of flops / peak and bytes / bandwidth. Nothing when either ceiling is unknown.
std::optional<double> floor_us(const Device& device, const std::string& number_type, double flops,
                               double bytes);

// A standalone SVG of the run's timed results on that device; empty if it has none, or no ceilings.
std::string roofline_svg(const Run& run, const Device& device);

}  // namespace moecheck
