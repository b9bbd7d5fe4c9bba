#pragma once

// Verdicts on the results of an op that is run alone, element by element.

#include "harness/verdicts/interval.h"
#include "harness/verdicts/judgement.h"

namespace moecheck {

// `out` must have the reference's bits.
Judgement judge_bits(const Submission& submission);

// `legal` holds an interval for each element of `out`. A value may also be one of those, rounded to `dtype`.
Judgement judge_intervals(const std::string& name, const Tensor& out, const std::vector<Interval>& legal,
                          std::optional<double> width, const Grid& dtype, Rounds rounds);
// The norm of the intervals' radii over that of their values.
std::optional<double> width_of_norm(const std::vector<Interval>& legal);

// The legal activations of the input z, before they are rounded.
std::vector<Interval> activation_intervals(const Submission& submission);

}  // namespace moecheck
