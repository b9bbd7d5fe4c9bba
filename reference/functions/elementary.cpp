#include "reference/functions/elementary.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "reference/formats/vectorized.h"
#include "reference/functions/formulas.h"

namespace moecheck {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// ln(2) in two parts; the first is short enough for its product with an exponent to be exact.
constexpr double kLn2High = 0x1.62e42fee00000p-1;
constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
constexpr float kModerate = 700;  // up to here, exp is a normal double

// For |x| <= ln(2) / 2, where the first term left out is below 2^-56 of the sum.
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

// `estimate` rounded, or NaN where the scalar function must decide.
[[gnu::always_inline]] inline float round_if_certain(double estimate, float exp_argument) {
  const int32_t inner = float_bits(static_cast<float>(estimate * (1 - formulas::kDoubleError)));
  const int32_t outer = float_bits(static_cast<float>(estimate * (1 + formulas::kDoubleError)));
  const bool moderate = (float_bits(exp_argument) & kF32MagnitudeMask) < float_bits(kModerate);
  return bits_float(blend(moderate, blend(inner == outer, inner, kF32NanBits), kF32NanBits));
}

MOECHECK_VECTORIZED
void estimate_exp(const float* x, int64_t count, float* results) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) results[i] = round_if_certain(moderate_exp(x[i]), x[i]);
}

MOECHECK_VECTORIZED
void estimate_silu(const float* x, int64_t count, float alpha, float* results) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const double g = x[i];
    results[i] = round_if_certain(g / (1 + moderate_exp(-g * alpha)), x[i] * alpha);
  }
}

double portable_sqrt(double x) { return std::sqrt(x); }  // IEEE 754 has it correctly rounded

}  // namespace

double portable_exp(double x) {
  if (std::fabs(x) < kModerate) return moderate_exp(x);
  if (std::isnan(x)) return x;
  if (std::fabs(x) > 750) return x > 0 ? kInfinity : 0;
  return x > 0 ? moderate_exp(x, -128) * 0x1p128 : moderate_exp(x, 128) * 0x1p-128;
}

double portable_expm1(double x) {
  if (x == 0) return x;
  return std::fabs(x) < kLn2High / 2 ? expm1_series(x) : portable_exp(x) - 1;
}

double portable_log(double x) {
  if (x == 0) return -kInfinity;
  if (!(x > 0)) return std::numeric_limits<double>::quiet_NaN();
  if (x == kInfinity) return x;
  int exponent = 0;
  double significand = std::frexp(x, &exponent);
  if (significand < std::numbers::sqrt2 / 2) {
    significand *= 2;
    --exponent;
  }
  const double s = (significand - 1) / (significand + 1);  // log(significand) = 2 atanh(s)
  constexpr std::array<double, 10> kSeries{1.0 / 21, 1.0 / 19, 1.0 / 17, 1.0 / 15, 1.0 / 13,
                                           1.0 / 11, 1.0 / 9,  1.0 / 7,  1.0 / 5,  1.0 / 3};
  double tail = 0;
  for (const double coefficient : kSeries) tail = (tail + coefficient) * (s * s);
  return exponent * kLn2High + (2 * s + (2 * s * tail + exponent * kLn2Low));
}

double portable_log1p(double x) {
  const double sum = 1 + x;
  if (sum == 1 || x == kInfinity) return x;
  return portable_log(sum) * (x / (sum - 1));  // the quotient undoes the rounding of the sum
}

float exact_exp(float x) {
  return formulas::correctly_rounded(x, [](auto value) { return portable_exp(value); });
}

float exact_tanh(float x) {
  return formulas::correctly_rounded(x, [](auto value) { return formulas::tanh(value); });
}

float exact_sigmoid(float x) {
  return formulas::correctly_rounded(x, [](auto value) { return formulas::sigmoid(value); });
}

float exact_sqrt_softplus(float x) {
  return formulas::correctly_rounded(x, [x](auto value) {
    return portable_sqrt(x > 0 ? value + portable_log1p(portable_exp(-value))
                               : portable_log1p(portable_exp(value)));
  });
}

float exact_silu(float x, float alpha) {
  return formulas::correctly_rounded(x, [alpha](auto g) { return g * formulas::sigmoid(g * alpha); });
}

void exact_exp(std::span<const float> x, std::span<float> results) {
  estimate_exp(x.data(), std::ssize(x), results.data());
  for (size_t i = 0; i < x.size(); ++i) {
    if (std::isnan(results[i])) results[i] = exact_exp(x[i]);
  }
}

void exact_silu(std::span<const float> x, float alpha, std::span<float> results) {
  estimate_silu(x.data(), std::ssize(x), alpha, results.data());
  for (size_t i = 0; i < x.size(); ++i) {
    if (std::isnan(results[i])) results[i] = exact_silu(x[i], alpha);
  }
}

}  // namespace moecheck
