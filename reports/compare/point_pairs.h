// Which result of one side stands against which of the other.
#pragma once

#include "reports/compare/sides.h"

namespace moecheck {

// One case on one device. It points into the sides, and is null where a side has no result.
struct PointPair {
  const Sighting* a = nullptr;
  const Sighting* b = nullptr;

  const Result& either() const { return *(a != nullptr ? a : b)->result; }
};

bool compares_each_kernel_with_itself(const SideToCompare& a, const SideToCompare& b);

// In the order of A's results, and then of B's.
std::vector<PointPair> pair_points(const SideToCompare& a, const SideToCompare& b);

}  // namespace moecheck
