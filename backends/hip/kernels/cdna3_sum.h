// One step of CDNA3's matrix unit in integers, after the published model (MMA-Sim 2.1.1, arXiv 2511.10909).
#pragma once

#include "kernels/numbers.h"

namespace hip_backend {

// significand * 2^(exponent - the format's fraction bits), not normalized.
struct Factor {
  // These two decide the exponent of any product that they enter. A special significand is ±1, or 0 for NaN.
  static constexpr int kZero = -2000;
  static constexpr int kSpecial = 8000;

  int16_t significand;
  int16_t exponent;
};

template <Element kElement>
ANYWHERE constexpr Factor factor_of(uint32_t code) {
  constexpr Encoding kFormat = encoding_of(kElement);
  constexpr int kHiddenBit = 1 << kFormat.fraction_bits;
  const uint32_t size = code & (kFormat.sign - 1);
  const int sign = size != code ? -1 : 1;
  if (size > kFormat.largest || code == kFormat.nan)
    return {static_cast<int16_t>(size == kFormat.overflow ? sign : 0), Factor::kSpecial};
  if (size == 0) return {0, Factor::kZero};
  const int field = static_cast<int>(size) / kHiddenBit;
  return {static_cast<int16_t>(sign * (static_cast<int>(size) % kHiddenBit + (field > 0 ? kHiddenBit : 0))),
          static_cast<int16_t>(larger(field, 1) - kFormat.bias)};
}

template <Element kElement>
class Cdna3Step {
 public:
  // FP8 sums its even and its odd products apart.
  static constexpr int kParts = bits_of(kElement) == 8 ? 2 : 1;
  static constexpr int kLength = 8 * kParts;

  // c + the sum of kLength products.
  ANYWHERE static float run(const Factor* a, const Factor* b, float c) {
    int exponents[kParts];
    int top = 2 * Factor::kZero;
    for (int part = 0; part < kParts; ++part) {
      exponents[part] = largest_exponent(a + part, b + part);
      top = larger(top, exponents[part]);
    }
    if (top >= 127 || !is_finite(c)) {
      if (const float special = special_result(a, b, c); !is_finite(special)) return special;
    }
    int32_t sum = 0;
    for (int part = 0; part < kParts; ++part)
      sum += aligned_sum(a + part, b + part, exponents[part]) >> smaller(top - exponents[part], 31);
    return add_to(c, sum, top);
  }

 private:
  static constexpr int kKeptBits = 24;
  static constexpr int kProductBits = 2 * encoding_of(kElement).fraction_bits;

  ANYWHERE static int largest_exponent(const Factor* a, const Factor* b) {
    int largest = 2 * Factor::kZero;
    for (int k = 0; k < kLength; k += kParts) largest = larger(largest, a[k].exponent + b[k].exponent);
    return largest;
  }

  // In units of 2^(exponent - kKeptBits), to which each product is cut toward zero.
  ANYWHERE static int32_t aligned_sum(const Factor* a, const Factor* b, int exponent) {
    int32_t sum = 0;
    for (int k = 0; k < kLength; k += kParts) {
      const int32_t product = a[k].significand * b[k].significand;
      const int32_t sign = product >> 31;
      const int32_t size = ((product ^ sign) - sign) << (kKeptBits - kProductBits) >>
                           smaller(exponent - a[k].exponent - b[k].exponent, 31);
      sum += (size ^ sign) - sign;
    }
    return sum;
  }

  ANYWHERE static double power(int exponent) { return as<double>(int64_t{exponent + 1023} << 52); }

  // Finite unless the step gives an infinity or NaN. A product that overflows counts as an infinity.
  ANYWHERE static float special_result(const Factor* a, const Factor* b, float c) {
    float special = is_finite(c) ? 0 : c;
    for (int k = 0; k < kLength; ++k) {
      const int product = a[k].significand * b[k].significand;
      const int exponent = a[k].exponent + b[k].exponent;
      const float infinity = static_cast<float>(product) * as<float>(kInfinityBits);
      if (exponent > Factor::kSpecial / 2 ||
          (exponent >= 127 && larger(product, -product) * power(exponent - kProductBits) >= 0x1p128)) {
        special += infinity;
      }
    }
    return special;
  }

  // Both terms are rounded down, which an arithmetic shift does. Their sum is normalized, rounded down
  // again, and then rounded to nearest even.
  ANYWHERE static float add_to(float c, int32_t sum, int sum_exponent) {
    constexpr int kExtraBits = 8;
    constexpr int kNormalizedBits = 31;
    const int field = static_cast<int>(magnitude_bits(c) >> 23);
    const int c_exponent = larger(field, 1) - 127;
    const auto size = static_cast<int32_t>((magnitude_bits(c) & 0x7FFFFF) | (field > 0 ? 0x800000 : 0));
    const int top = larger(sum_exponent, c_exponent);
    const bool lost = kParts == 2 && c_exponent < top - kKeptBits - 1;
    const int32_t kept = lost ? 0 : (c < 0 ? -2 * size : 2 * size) >> smaller(top - c_exponent, 31);
    const int64_t total =
        (int64_t{sum} << kExtraBits >> smaller(top - sum_exponent, 63)) + (int64_t{kept} << kExtraBits);
    const int last_bit = top - kKeptBits - kExtraBits;
    const int leading_bit = static_cast<int>(as<int64_t>(static_cast<double>(total)) >> 52 & 0x7FF) - 1023;
    const int dropped = larger(larger(last_bit + leading_bit, -126) - kNormalizedBits - last_bit, 0);
    return static_cast<float>(static_cast<double>(total >> dropped) * power(last_bit + dropped));
  }
};

}  // namespace hip_backend
