#pragma once

#include <string>
#include <vector>

#include "harness/diagnose/wrong_elements.h"

namespace moecheck {

// What the wrong values have in common, if anything: zeros, NaN, a gain.
std::string value_pattern(const WrongElements& wrong);
// The same for where they lie: an expert, a slot, a tile's edge, a band or a period.
std::vector<std::string> place_patterns(const WrongElements& wrong);

}  // namespace moecheck
