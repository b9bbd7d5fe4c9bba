#include "harness/backend/protocol/row_distance.h"

#include <algorithm>
#include <cmath>

namespace moecheck {

double row_distance(std::span<const float> first, std::span<const float> second) {
  double change = 0;
  double size = 0;
  for (size_t i = 0; i < first.size(); ++i) {
    if (std::isfinite(first[i])) size += double{first[i]} * first[i];
    const bool same = first[i] == second[i] && std::signbit(first[i]) == std::signbit(second[i]);
    if (same || (std::isnan(first[i]) && std::isnan(second[i]))) continue;
    const double difference = double{first[i]} - second[i];
    if (!std::isfinite(difference)) return HUGE_VAL;
    // Zeros of either sign are apart by next to nothing.
    change += std::max(difference * difference, 0x1p-400);
  }
  return change / (size + 0x1p-300);
}

}  // namespace moecheck
