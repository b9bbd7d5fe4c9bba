#pragma once

#include <optional>
#include <vector>

#include "harness/diagnose/wrong_elements.h"

namespace moecheck {

// What the wrong values have in common, if anything: zeros, NaN, a gain.
// A gain goes into `size`.
std::optional<ErrorPattern> value_pattern(const WrongElements& wrong, ErrorSize& size);
// Finds patterns in where the wrong elements lie: an expert, a slot, a tile's edge, a band or a period.
std::vector<ErrorPattern> place_patterns(const WrongElements& wrong);

}  // namespace moecheck
