// Matrix units that a user declares as text: BASE/field=value/...
#pragma once

#include <string_view>

#include "reference/gemm/matrix_unit.h"

namespace moecheck {

// With these limits, every aligned sum of a step is exact in a double.
inline constexpr int kLongestStep = 128;
inline constexpr int kMostAlignedBits = 36;

// The result has no name yet. Refuses text that declares no unit.
MatrixUnit parse_unit(std::string_view text);

}  // namespace moecheck
