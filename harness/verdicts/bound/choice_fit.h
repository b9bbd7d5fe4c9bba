// One pass over the experts that tries several choices on some tokens.
#pragma once

#include "harness/verdicts/bound/output_tests.h"

namespace moecheck {

inline constexpr int kFewestDraws = 8;

struct ChoiceFit {
  BoundResult tests;
  std::vector<float> expected;
  std::vector<QuantizerChoice> choices;  // those that this data cannot tell apart
};

// Every choice is in one result, and results come in the order of their first choice.
std::vector<ChoiceFit> fit_choices(const BoundedLayer& layer, std::span<const int64_t> tokens,
                                   const std::vector<QuantizerChoice>& choices, int draw_count);

}  // namespace moecheck
