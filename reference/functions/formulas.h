// Formulas written once for double and DoubleDouble, and the step that rounds them correctly.
#pragma once

#include <cmath>

#include "reference/functions/double_double.h"
#include "reference/functions/elementary.h"

namespace moecheck::formulas {

// Bounds the relative error of every formula in double. The worst is tanh GELU: four roundings in an argument
// of up to 110, which the exponential magnifies to 2^-44.
inline constexpr double kDoubleError = 0x1p-41;

inline double leading(double x) { return x; }
inline double leading(DoubleDouble x) { return x.hi; }

// A constant in as much precision as Number has.
template <typename Number>
constexpr Number constant(DoubleDouble value) {
  if constexpr (sizeof(Number) == sizeof(double)) {
    return value.hi;
  } else {
    return value;
  }
}

template <typename Number>
Number sigmoid(Number x) {
  if (!(leading(x) < 0)) return 1 / (1 + portable_exp(-x));
  const Number power = portable_exp(x);
  return power / (1 + power);
}

template <typename Number>
Number tanh(Number x) {
  const bool negative = std::signbit(leading(x));
  const Number fall = portable_expm1((negative ? x : -x) * 2);
  const Number magnitude = -fall / (2 + fall);
  return negative ? -magnitude : magnitude;
}

// `formula` of x, correctly rounded: in double, and again in DoubleDouble if that is too near a tie to tell.
template <typename Formula>
float correctly_rounded(float x, const Formula& formula) {
  const double estimate = formula(static_cast<double>(x));
  const auto inner = static_cast<float>(estimate * (1 - kDoubleError));
  const auto outer = static_cast<float>(estimate * (1 + kDoubleError));
  if (inner == outer || !std::isfinite(x) || std::isnan(estimate)) return static_cast<float>(estimate);
  return round_to_float(formula(DoubleDouble(x)));
}

}  // namespace moecheck::formulas
