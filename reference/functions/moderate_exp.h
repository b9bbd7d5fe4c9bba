// The core of portable_exp(), for loops that must vectorize.
#pragma once

#include <cstdint>
#include <numbers>

namespace moecheck {

// ln(2) in two parts; the first is short enough for its product with an exponent to be exact.
inline constexpr double kLn2High = 0x1.62e42fee00000p-1;
inline constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
inline constexpr float kModerate = 700;  // up to here, exp is a normal double

// The series holds for |x| <= ln(2) / 2, where the first term left out is below 2^-56 of the sum.
[[gnu::always_inline]] inline double expm1_series(double x) {
  const double x2 = x * x;
  const double x4 = x2 * x2;
  const double low = (1.0 / 2 + x * (1.0 / 6)) + x2 * (1.0 / 24 + x * (1.0 / 120));
  const double middle = (1.0 / 720 + x * (1.0 / 5040)) + x2 * (1.0 / 40320 + x * (1.0 / 362880));
  const double high =
      (1.0 / 3628800 + x * (1.0 / 39916800)) + x2 * (1.0 / 479001600 + x * (1.0 / 6227020800));
  return x + x2 * (low + x4 * (middle + x4 * high));
}

// exp(x) * 2^shift, without branches. Meaningless unless the result is a normal double.
[[gnu::always_inline]] inline double moderate_exp(double x, int shift = 0) {
  constexpr double kAligner = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  const double aligned = x * std::numbers::log2e + kAligner;
  const double twos = aligned - kAligner;
  const uint64_t power = (__builtin_bit_cast(uint64_t, aligned) + 1023 + shift) << 52;
  return (1 + expm1_series((x - twos * kLn2High) - twos * kLn2Low)) * __builtin_bit_cast(double, power);
}

}  // namespace moecheck
