#include "reference/gemm/exact_sum.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

namespace moecheck {
namespace {

constexpr int kFractionBits = 52;
constexpr int kLowestExponent = -1074;
constexpr int64_t kDigitMask = 0xFFFFFFFF;

// Leaves every digit but the last in [0, 2^32).
void pass_carries(std::span<int64_t> digits) {
  for (size_t i = 0; i + 1 < digits.size(); ++i) {
    digits[i + 1] += digits[i] >> 32;
    digits[i] &= kDigitMask;
  }
}

}  // namespace

void ExactSum::add(double value) {
  if (value == 0) return;
  if (!std::isfinite(value)) {
    special_ += value;
    return;
  }
  const auto bits = std::bit_cast<uint64_t>(std::fabs(value));
  const int position = std::max(static_cast<int>(bits >> kFractionBits), 1) - 1;
  const uint64_t significand = bits - (static_cast<uint64_t>(position) << kFractionBits);
  const int digit = position / kDigitBits;
  const int shift = position % kDigitBits;
  const int64_t sign = value < 0 ? -1 : 1;
  const auto upper = static_cast<int64_t>(significand >> (kDigitBits - shift));
  digits_[digit] += sign * (static_cast<int64_t>(significand << shift) & kDigitMask);
  digits_[digit + 1] += sign * (upper & kDigitMask);
  digits_[digit + 2] += sign * (upper >> kDigitBits);
}

void ExactSum::add_product(double x, double y, double z) {
  const double product = x * y;
  if (!std::isfinite(product * z)) {
    add(product * z);
    return;
  }
  for (const double part : {product, std::fma(x, y, -product)}) {
    const double scaled = part * z;
    add(scaled);
    if (z != 1) add(std::fma(part, z, -scaled));
  }
}

float ExactSum::rounded() const {
  if (special_ != 0) return static_cast<float>(special_);
  auto digits = digits_;
  pass_carries(digits);
  const bool negative = digits.back() < 0;
  if (negative) {
    for (int64_t& digit : digits) digit = -digit;
    pass_carries(digits);
  }
  int top = kDigits - 1;
  while (top > 1 && digits[top] == 0) --top;

  // The leading 33 to 53 bits, the last set if any below it is: they round to fp32 as the whole sum does.
  uint64_t leading = (static_cast<uint64_t>(digits[top]) << kDigitBits) | digits[top - 1];
  const int excess = std::max(static_cast<int>(std::bit_width(leading)) - (kFractionBits + 1), 0);
  const bool inexact =
      std::countr_zero(leading) < excess ||
      std::any_of(digits.begin(), digits.begin() + top - 1, [](int64_t d) { return d != 0; });
  leading = (leading >> excess) | (inexact ? 1 : 0);
  const int exponent = (top - 1) * kDigitBits + excess + kLowestExponent;
  const auto magnitude = static_cast<float>(std::ldexp(static_cast<double>(leading), exponent));
  return negative ? -magnitude : magnitude;
}

}  // namespace moecheck
