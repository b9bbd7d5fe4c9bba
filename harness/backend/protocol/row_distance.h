#pragma once

#include <span>

namespace moecheck {

// The squared error of `second`, relative to `first`. It is 0 for the same bits, and infinite if only one is
// finite.
double row_distance(std::span<const float> first, std::span<const float> second);

}  // namespace moecheck
