#include "reference/functions/elementary.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "reference/formats/vectorized.h"
#include "reference/functions/formulas.h"
#include "reference/functions/moderate_exp.h"

namespace moecheck {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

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
