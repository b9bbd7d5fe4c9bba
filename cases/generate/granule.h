#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace moecheck {

// The largest power of two that divides `value`, which is normal and not 0.
inline double granule(double value) {
  const auto bits = std::bit_cast<uint64_t>(std::fabs(value));
  const uint64_t unless_power_of_two = -static_cast<uint64_t>(bits << 12 != 0);
  return std::fabs(value) - std::bit_cast<double>(bits & (bits - 1) & unless_power_of_two);
}

}  // namespace moecheck
