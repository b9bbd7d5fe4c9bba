// The first half of an expert, in intervals: from x to h.
#pragma once

#include "harness/verdicts/bound/layer.h"

namespace moecheck {

// h of one expert's routes before it is quantized, [routes, width].
struct HiddenRows {
  int64_t width = 0;
  std::vector<Interval> h;
  std::vector<float> drift;        // how far errors that do not cancel can move each value
  std::vector<uint32_t> keys;      // equal for values whose errors are equal
  std::vector<uint8_t> unbounded;  // for each route: some legal kernel's h is not finite. Its row holds zeros
  std::vector<Interval> z;         // the stage "gemm1", if it was asked for
};

// One result for each choice.
std::vector<HiddenRows> bound_hidden(const BoundedLayer& layer, const ExpertRoutes& routes,
                                     const std::vector<QuantizerChoice>& choices, bool keep_z = false);

// Zeroes each row of `width` values that holds one that is not finite, and flags it.
void clear_unbounded_rows(std::span<Interval> values, int64_t width, std::vector<uint8_t>& unbounded);

}  // namespace moecheck
