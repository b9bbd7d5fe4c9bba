#include "harness/verdicts/probe/activation_values.h"

#include "harness/verdicts/legal/activation.h"
#include "reference/functions/elementary.h"

namespace moecheck {
namespace {

// From here on, even a sigmoid that is made from tanh.approx is 1.
constexpr float kSaturatedArgument = 15.9F;

ValueRange ends_of(ValueRange range, const auto& function) {
  const auto first = static_cast<float>(function(range.low));
  const float last = range.high == range.low ? first : static_cast<float>(function(range.high));
  return ValueRange{std::min(first, last), std::max(first, last)}.blurred();
}

LegalValues capped(const LegalValues& values, float limit) {
  return values.map(
      [=](ValueRange range) { return ValueRange{std::min(range.low, limit), std::min(range.high, limit)}; });
}

// Eager code may round the exponential and the denominator too.
LegalValues sigmoid_values(const Grid& dtype, ValueRange argument) {
  if (argument.low > kSaturatedArgument) return LegalValues(ValueRange{1 - kFewUlps, 1});
  if (argument.high < -10)
    return LegalValues(
        ValueRange{-kSigmoidError, static_cast<float>(1.01 * portable_exp(argument.high)) + kSigmoidError});
  const LegalValues exponential(ends_of(argument, [](double a) { return portable_exp(-a); }));
  const LegalValues denominator = (exponential.maybe_rounded(dtype) + LegalValues(1)).maybe_rounded(dtype);
  return denominator.map(
      [](ValueRange range) { return ValueRange{1 / range.high, 1 / range.low}.widened(kSigmoidError); });
}

LegalValues silu_values(const Activation& activation, const Grid& dtype, ValueRange g) {
  const float alpha = activation.kind == ActivationKind::Silu ? activation.alpha : 1;
  const LegalValues argument =
      (alpha == 1 ? LegalValues(g) : LegalValues(g) * LegalValues(alpha)).maybe_rounded(dtype);
  return LegalValues(g) *
         argument.map([&](ValueRange a) { return sigmoid_values(dtype, a); }).maybe_rounded(dtype);
}

// None of these functions has a slope over 1.2, but for the square, which is monotonic. So a turning point
// within the range lies no farther than the range is wide from the value at its nearer end.
ValueRange other_function_values(const Activation& activation, ValueRange g) {
  const ValueRange ends = ends_of(g, [&](double value) { return gate_factor(activation, value); });
  const ActivationKind kind = activation.kind;
  if (kind == ActivationKind::Relu || kind == ActivationKind::Relu2 || kind == ActivationKind::Identity)
    return ends;
  return ends.widened(kSigmoidError * g.largest() + (g.low < 0 ? g.high - g.low : 0));
}

LegalValues gate_values(const Activation& activation, const Grid& dtype, const LegalValues& g) {
  const float limit = activation.limit.value_or(kUnbounded);
  const auto silu = [&](ValueRange range) { return silu_values(activation, dtype, range); };
  if (activation.kind == ActivationKind::SiluStep) return capped(g.map(silu), limit);
  const LegalValues limited = activation.limit ? capped(g, limit).maybe_rounded(dtype) : g;
  if (activation.kind == ActivationKind::Silu) return limited.map(silu);
  return limited.map([&](ValueRange range) { return other_function_values(activation, range); });
}

LegalValues times_up(const Activation& activation, const Grid& dtype, const LegalValues& f,
                     const LegalValues& u) {
  if (!u.finite()) return u;
  if (!activation.limit && activation.beta == 0 && activation.kind != ActivationKind::Situ) return f * u;
  const LegalValues up = u.map([&](ValueRange range) {
    const float error = activation.kind == ActivationKind::Situ
                            ? 2 * kSigmoidError * std::fabs(activation.beta)
                            : kFewUlps * range.largest();
    return ends_of(range, [&](double value) { return up_factor(activation, value); }).widened(error);
  });
  return f * up.maybe_rounded(dtype);
}

}  // namespace

std::vector<LegalValues> activation_values(const Activation& activation, const Grid& dtype,
                                           std::span<const LegalValues> z) {
  const size_t width = z.size() / (activation.gated ? 2 : 1);
  std::vector<LegalValues> h;
  h.reserve(width);
  LegalValues f;
  for (size_t i = 0; i < width; ++i) {
    // A probe's gates are mostly equal.
    if (i == 0 || z[i] != z[i - 1])
      f = z[i].finite() ? gate_values(activation, dtype, z[i]).maybe_rounded(dtype) : z[i];
    h.push_back(activation.gated ? times_up(activation, dtype, f, z[width + i]) : f);
  }
  return h;
}

}  // namespace moecheck
