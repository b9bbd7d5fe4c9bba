// The arrangements in which libraries want their weights.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "reference/ops/problem.h"

namespace moecheck {

struct WeightLayoutInfo {
  std::string name;
  std::string description;
  std::vector<std::string> schemes;
};

// "canonical" is the first.
std::vector<WeightLayoutInfo> weight_layouts();

// The problem with its weights in that layout. Experts are arranged only when they are asked for. Refuses a
// scheme or a shape that the layout cannot take, and says what would work. Padding may come before another
// layout, as in "padded_256+trtllm". A separate shared expert stays canonical.
Problem arrange_weights(const Problem& canonical, std::string_view layout);

// The inverse. It takes the canonical sizes from the parameters.
Problem restore_weights(const Problem& arranged, std::string_view layout);

}  // namespace moecheck
