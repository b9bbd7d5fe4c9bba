#pragma once

#include <span>
#include <vector>

#include "harness/verdicts/interval.h"
#include "reference/functions/activation.h"

namespace moecheck {

// Carries intervals through an activation, with every evaluation and inner rounding that a profile leaves
// legal.
class ActivationInterval {
 public:
  ActivationInterval(const Activation& activation, const Profile& profile, const Format& dtype);

  // h, before the rounding at `act`. Without a gate, `u` is not read.
  std::vector<Interval> operator()(std::span<const Interval> g, std::span<const Interval> u) const;

 private:
  std::vector<Interval> silu_in_steps(std::span<const Interval> g) const;
  Interval whole_function(const Interval& g) const;

  Activation activation_;
  Grid dtype_;
  Rounds steps_;
  Rounds function_;
  bool silu_;
  float factor_error_;       // of what multiplies g, such as the sigmoid
  float turning_point_ = 0;  // the one g at which f is not monotonic
};

}  // namespace moecheck
