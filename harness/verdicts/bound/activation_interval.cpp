#include "harness/verdicts/bound/activation_interval.h"

#include "harness/verdicts/legal/activation.h"
#include "reference/functions/elementary.h"

namespace moecheck {
namespace {

// A function that rises or falls throughout.
template <typename Function>
Interval map_monotonic(const Interval& values, const Function& function) {
  Interval result = Interval::point(static_cast<float>(function(values.mid)));
  if (values.low != values.mid) result.include(static_cast<float>(function(values.low)));
  if (values.high != values.mid) result.include(static_cast<float>(function(values.high)));
  return result;
}

Interval capped(const Interval& values, float limit) {
  return {std::min(values.low, limit), std::min(values.mid, limit), std::min(values.high, limit)};
}

// Where |f| peaks on the side on which it decays to 0.
float find_turning_point(const Activation& activation) {
  double near = 0;
  double far = activation.kind == ActivationKind::Silu && activation.alpha != 0 ? -8 / activation.alpha : -8;
  for (int step = 0; step < 40; ++step) {
    const double third = (far - near) / 3;
    if (std::fabs(gate_factor(activation, near + third)) < std::fabs(gate_factor(activation, far - third))) {
      near += third;
    } else {
      far -= third;
    }
  }
  return static_cast<float>(near);
}

bool is_piecewise_polynomial(ActivationKind kind) {
  return kind == ActivationKind::Relu || kind == ActivationKind::Relu2 || kind == ActivationKind::Identity;
}

}  // namespace

ActivationInterval::ActivationInterval(const Activation& activation, const Profile& profile,
                                       const Format& dtype)
    : activation_(activation),
      dtype_(dtype),
      steps_(rounds_at(profile, RoundingPoint::ActSteps)),
      function_(rounds_at(profile, RoundingPoint::ActFn)),
      silu_(activation.kind == ActivationKind::Silu || activation.kind == ActivationKind::SiluStep),
      factor_error_(profile.is_open(ProfileField::ActMath)
                        ? kSigmoidError
                        : kFewUlps + 2 * formula_error(activation, profile.activation_arithmetic(dtype))),
      turning_point_(find_turning_point(activation)) {}

Interval ActivationInterval::operator()(const Interval& g, const Interval& u) const {
  if (!g.finite() || (activation_.gated && !u.finite())) return {-kUnbounded, 0, kUnbounded};
  const Interval f = dtype_.round(gate(g), function_);
  if (!activation_.gated) return f;
  const Interval up = map_monotonic(u, [&](double value) { return up_factor(activation_, value); });
  return (f * dtype_.round(up.with_fp32_error(), steps_)).with_fp32_error().widened(kUnderflow);
}

Interval ActivationInterval::gate(const Interval& g) const {
  return silu_ && steps_ != Rounds::Never ? silu_in_steps(g) : whole_function(g);
}

// The sigmoid's error is absolute: 0.5 tanh(a / 2) + 0.5 cancels for negative a.
Interval ActivationInterval::silu_in_steps(Interval g) const {
  const bool step = activation_.kind == ActivationKind::SiluStep;
  const float limit = activation_.limit.value_or(kUnbounded);
  if (!step) g = capped(g, limit);
  const Interval argument = dtype_.round(g * Interval::point(step ? 1 : activation_.alpha), steps_);
  const Interval sigmoid = map_monotonic(argument, [](double a) { return 1 / (1 + portable_exp(-a)); });
  const Interval f = (g * dtype_.round(sigmoid.widened(factor_error_), steps_)).with_fp32_error();
  return step ? capped(f, limit) : f;
}

// A smooth f is g times a factor below 1, which may come from a sum that cancels, such as 1 + erf.
Interval ActivationInterval::whole_function(const Interval& g) const {
  Interval f = map_monotonic(g, [&](double value) { return gate_factor(activation_, value); });
  if (g.contains(turning_point_)) f.include(static_cast<float>(gate_factor(activation_, turning_point_)));
  if (is_piecewise_polynomial(activation_.kind)) return f.with_fp32_error();
  return f.widened(factor_error_ *
                       std::max(f.largest(), std::min(g.largest(), activation_.limit.value_or(kUnbounded))) +
                   factor_error_ * std::max(-g.low, 0.0F) + kUnderflow);
}

}  // namespace moecheck
