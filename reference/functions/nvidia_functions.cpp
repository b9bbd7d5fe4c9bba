#include "reference/functions/nvidia_functions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "reference/formats/format.h"
#include "reference/functions/nvidia_coefficients.h"

namespace moecheck::nvidia {
namespace {

constexpr int kFractionBits = 23;
constexpr int64_t kFractionMask = (1 << kFractionBits) - 1;
constexpr float kNan = std::bit_cast<float>(0x7FFFFFFFU);
constexpr float kSmallestNormal = std::numeric_limits<float>::min();
constexpr float kLog2OfE = std::bit_cast<float>(0x3FB8AA3BU);
constexpr float kLog2OfERemainder = std::bit_cast<float>(0x32A57060U);

// `x` must be a normal number.
int exponent_of(float x) {
  return static_cast<int>(std::bit_cast<uint32_t>(x) >> kFractionBits & 0xFF) - 127;
}
int64_t fraction_of(float x) { return std::bit_cast<uint32_t>(x) & kFractionMask; }

float flushed(float x) { return std::fabs(x) < kSmallestNormal ? std::copysign(0.0F, x) : x; }

// The unit's squarer drops the low bits of each partial product.
int64_t truncated_square(int64_t place) {
  int64_t sum = 0;
  for (int bit = 0; bit < kPlaceBits; ++bit) sum += (place >> bit & 1) * (place >> (kPlaceBits + 1 - bit));
  return sum >> 1;
}

int64_t evaluate(const Quadratic& segment, int constant_shift, int64_t place, int64_t square) {
  return (int64_t{segment.constant} << constant_shift) + segment.linear * place + segment.square * square;
}

// Exact, since a significand has at most 24 bits, unless the result is subnormal.
float scale_and_flush(int64_t significand, int exponent) {
  const double value = std::ldexp(static_cast<double>(significand), exponent);
  return value < kSmallestNormal ? 0 : static_cast<float>(value);
}

// The 16-bit forms drop the low bits of the fp32 result. One past the format's range is still an infinity.
float cut_to(const Format& format, float x) {
  return decode(format, encode(format, x, Overflow::InfinityOrNan, Rounding::TowardZero));
}

// The coefficients are the bits of floats, from the highest power down.
template <size_t Count>
float horner(const std::array<uint32_t, Count>& coefficients, float x) {
  auto sum = std::bit_cast<float>(coefficients[0]);
  for (size_t i = 1; i < Count; ++i) sum = std::fma(sum, x, std::bit_cast<float>(coefficients[i]));
  return sum;
}

}  // namespace

float rcp(float x) {
  if (std::isnan(x)) return kNan;
  if (!std::isnormal(x)) return 1 / flushed(x);
  const int64_t fraction = fraction_of(x);
  const int64_t place = fraction & kPlaceMask >> 1;
  const int64_t sum =
      evaluate(kRcpSegments[fraction >> (kPlaceBits - 1)], 13, place, truncated_square(2 * place)) + kRcpBias;
  return std::copysign(scale_and_flush(sum >> 15, -24 - exponent_of(x)), x);
}

float rsqrt(float x) {
  if (std::isnan(x) || flushed(x) < 0) return kNan;
  if (!std::isnormal(x)) return 1 / flushed(x);
  const int exponent = exponent_of(x);
  const int64_t argument = int64_t{exponent & 1} << kFractionBits | fraction_of(x);
  if (argument == 0) return scale_and_flush(1, -(exponent >> 1));
  const int64_t place = argument & kPlaceMask;
  const int64_t sum =
      evaluate(kRsqrtSegments[argument >> kPlaceBits], 14, place, 4 * truncated_square(place)) + kRsqrtBias;
  return scale_and_flush(sum >> 16, -24 - (exponent >> 1));
}

float ex2(float x) {
  if (std::isnan(x)) return kNan;
  if (std::fabs(x) >= 128) return x > 0 ? std::numeric_limits<float>::infinity() : 0;
  // A fixed-point number. A negative one with a fraction is in ones' complement.
  auto argument = static_cast<int64_t>(std::ldexp(std::fabs(x), kFractionBits));
  if (x < 0) argument = (argument & kFractionMask) == 0 ? -argument : ~argument;
  const int64_t place = argument & kPlaceMask;
  const int64_t sum =
      evaluate(kEx2Segments[(argument & kFractionMask) >> kPlaceBits], 13, place, truncated_square(place)) +
      kEx2Bias;
  return scale_and_flush(sum >> 15, static_cast<int>(argument >> kFractionBits) - kFractionBits);
}

float tanh(float x) {
  if (std::isnan(x)) return kNan;
  if (exponent_of(x) < kLowestTanhExponent) return x;
  if (std::fabs(x) >= 8) return std::copysign(1.0F, x);
  const auto [shift, first_segment] = kTanhBinades[exponent_of(x) - kLowestTanhExponent];
  const int64_t argument = fraction_of(x) >> shift;
  const int64_t place = argument & kPlaceMask;
  const auto sum = static_cast<uint64_t>(evaluate(kTanhSegments[first_segment + (argument >> kPlaceBits)], 15,
                                                  place, 2 * truncated_square(place)));
  const int dropped = 64 - std::countl_zero(sum) - 24;
  return std::copysign(scale_and_flush(static_cast<int64_t>(sum >> dropped), dropped - 39), x);
}

float tanh_f16(float x) { return cut_to(kFp16, tanh(x)); }
float tanh_bf16(float x) { return cut_to(kBf16, tanh(x)); }
float ex2_f16(float x) { return cut_to(kFp16, ex2(x)); }
float ex2_bf16(float x) { return cut_to(kBf16, ex2(x)); }

float ex2_subnormal(float x) {
  if (x >= -126) return ex2(x);
  const float root = ex2(x / 2);
  return root * root;
}

float fast_exp(float x) { return ex2_subnormal(x * kLog2OfE); }

float exp(float x) {
  if (std::isnan(x)) return x;
  // The power of two, found by mapping the exponent's range to [0, 1] and saturating.
  const float position = std::clamp(std::fma(x, std::bit_cast<float>(0x3BBB989DU), 0.5F), 0.0F, 1.0F);
  const int power = static_cast<int>(252.0 * position) - 126;
  const float rest = std::fma(x, kLog2OfERemainder, std::fma(x, kLog2OfE, static_cast<float>(-power)));
  return ex2(rest) * std::ldexp(1.0F, power);
}

float divide_approx(float a, float b) {
  const float scale = std::fabs(b) < kSmallestNormal ? 0x1p24F : 1;
  return (a * scale) * rcp(b * scale);
}

float divide_full(float a, float b) {
  return std::fabs(b) > 0x1p126F ? divide_approx(a / 4, b / 4) : divide_approx(a, b);
}

// The constants of these two are those in the PTX that nvcc 13.0 emits.
float tanhf(float x) {
  constexpr std::array<uint32_t, 5> kNearZero{0x3C80F082, 0xBD563CAE, 0x3E085941, 0xBEAAA9ED, 0};
  constexpr float kSaturatesFrom = std::bit_cast<float>(0x41102CB4U);  // about 9.01
  const float size = std::fabs(x);
  if (size >= kSaturatesFrom) return std::copysign(1.0F, x);
  if (size >= 0.6F) return std::copysign(std::fma(rcp(ex2(size * (2 * kLog2OfE)) + 1), -2.0F, 1.0F), x);
  return std::fma(horner(kNearZero, x * x), x, x);
}

float erff(float x) {
  constexpr std::array<uint32_t, 7> kNearZero{0x38B1E96A, 0xBA574D20, 0x3BAAD5EA, 0xBCDC1BE7,
                                              0x3DE718AF, 0xBEC093AC, 0x3E0375D3};
  // This one gives log2(1 - erf(|x|)).
  constexpr std::array<uint32_t, 7> kTail{0x38EB4C3A, 0xBAAE005B, 0x3C09919F, 0xBD24D99A,
                                          0x3E235519, 0x3F69B4F9, 0x3F210A14};
  constexpr float kTailFrom = std::bit_cast<float>(0x3F8060FEU);  // about 1.003
  const float size = std::fabs(x);
  if (size >= kTailFrom) return std::copysign(1 - ex2(std::fma(horner(kTail, size), -size, -size)), x);
  return std::fma(horner(kNearZero, x * x), x, x);
}

}  // namespace moecheck::nvidia
