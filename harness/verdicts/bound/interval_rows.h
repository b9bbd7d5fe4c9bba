// Operations on whole rows of intervals, at vector speed.
#pragma once

#include <span>

#include "harness/verdicts/interval.h"

namespace moecheck {

bool all_finite(std::span<const Interval> values);
void round_intervals(const Grid& grid, Rounds rounds, std::span<Interval> values);
// Each value times `factor`, with the error of an fp32 product.
void scale_intervals(const Interval& factor, std::span<Interval> values);

}  // namespace moecheck
