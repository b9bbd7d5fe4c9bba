// A cheap look at every row of a layer that is too large to compare whole.
#pragma once

#include <span>
#include <vector>

#include "harness/verdicts/judgement.h"

namespace moecheck {

// The few tokens outside `sample`, which ascends, whose results look least right. The screen fails no row
// itself: a verdict judges those that it names.
//
// It computes, in plain floats, what some of the intermediate channels add to each row, and projects the
// backend's row on that. The other channels are nearly orthogonal to it, so a right row has a slope near 1.
std::vector<int64_t> suspect_tokens(const Submission& submission, std::span<const int64_t> sample);

}  // namespace moecheck
