#include "harness/verdicts/bound/activation_interval.h"

#include "harness/verdicts/bound/interval_rows.h"
#include "harness/verdicts/legal/activation.h"
#include "reference/functions/moderate_exp.h"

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
  return {lesser(values.low, limit), lesser(values.mid, limit), lesser(values.high, limit)};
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

Interval hull(float low, float mid, float high) {
  Interval result = Interval::point(mid);
  result.include(low);
  result.include(high);
  return result;
}

MOECHECK_INTERVAL_LOOP
void scale_gates(std::span<const Interval> g, float limit, float alpha, Interval* __restrict arguments) {
  for (size_t i = 0; i < g.size(); ++i) arguments[i] = capped(g[i], limit) * Interval::point(alpha);
}

MOECHECK_INTERVAL_LOOP
void take_sigmoids(float error, std::span<Interval> values) {
  // Beyond it, the sigmoid is 0 or 1 in fp32.
  constexpr float kFarOut = 200;
  const auto sigmoid = [](float a) {
    return static_cast<float>(1 / (1 + moderate_exp(-lesser(greater(a, -kFarOut), kFarOut))));
  };
  for (Interval& a : values) a = hull(sigmoid(a.low), sigmoid(a.mid), sigmoid(a.high)).widened(error);
}

MOECHECK_INTERVAL_LOOP
void multiply_by_gates(std::span<const Interval> g, float gate_limit, float limit, Interval* __restrict f) {
  for (size_t i = 0; i < g.size(); ++i)
    f[i] = capped((capped(g[i], gate_limit) * f[i]).with_fp32_error(), limit);
}

// up_factor(), but for situ.
MOECHECK_INTERVAL_LOOP
void clamp_and_shift(float limit, double beta, std::span<Interval> values) {
  const auto factor = [=](float u) { return static_cast<float>(lesser(greater(u, -limit), limit) + beta); };
  for (Interval& u : values) u = hull(factor(u.low), factor(u.mid), factor(u.high)).with_fp32_error();
}

MOECHECK_INTERVAL_LOOP
void multiply_by_ups(std::span<const Interval> up, Interval* __restrict f) {
  for (size_t i = 0; i < up.size(); ++i) f[i] = (f[i] * up[i]).with_fp32_error().widened(kUnderflow);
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

std::vector<Interval> ActivationInterval::operator()(std::span<const Interval> g,
                                                     std::span<const Interval> u) const {
  std::vector<Interval> h(g.size());
  if (silu_ && steps_ != Rounds::Never) {
    h = silu_in_steps(g);
  } else {
    std::ranges::transform(g, h.begin(),
                           [&](const Interval& gate) { return gate.finite() ? whole_function(gate) : gate; });
  }
  round_intervals(dtype_, function_, h);
  if (activation_.gated) {
    std::vector<Interval> up(u.begin(), u.end());
    if (activation_.kind == ActivationKind::Situ) {
      for (Interval& value : up)
        value = map_monotonic(value, [&](double x) { return up_factor(activation_, x); }).with_fp32_error();
    } else {
      clamp_and_shift(activation_.limit.value_or(kUnbounded), activation_.beta, up);
    }
    round_intervals(dtype_, steps_, up);
    multiply_by_ups(up, h.data());
  }
  if (all_finite(g) && (!activation_.gated || all_finite(u))) return h;
  for (size_t i = 0; i < g.size(); ++i) {
    if (!g[i].finite() || (activation_.gated && !u[i].finite())) h[i] = {-kUnbounded, 0, kUnbounded};
  }
  return h;
}

// The sigmoid's error is absolute: 0.5 tanh(a / 2) + 0.5 cancels for negative a.
std::vector<Interval> ActivationInterval::silu_in_steps(std::span<const Interval> g) const {
  const bool step = activation_.kind == ActivationKind::SiluStep;
  const float limit = activation_.limit.value_or(kUnbounded);
  const float gate_limit = step ? kUnbounded : limit;
  std::vector<Interval> f(g.size());
  scale_gates(g, gate_limit, step ? 1 : activation_.alpha, f.data());
  round_intervals(dtype_, steps_, f);
  take_sigmoids(factor_error_, f);
  round_intervals(dtype_, steps_, f);
  multiply_by_gates(g, gate_limit, step ? limit : kUnbounded, f.data());
  return f;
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
