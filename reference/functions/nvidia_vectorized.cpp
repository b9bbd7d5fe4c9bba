// The special function unit without branches, so that its loops vectorize. nvidia_functions.cpp has the
// scalar twins, which are the ones to read first.
#include <algorithm>

#include "reference/formats/vectorized.h"
#include "reference/functions/nvidia_coefficients.h"
#include "reference/functions/nvidia_functions.h"

namespace moecheck::nvidia {
namespace {

constexpr int32_t kNanBits = 0x7FFFFFFF;
constexpr int32_t kFractionField = kF32SmallestNormalBits - 1;

// A table in the form that vector gathers can read.
template <size_t Count>
struct Columns {
  int32_t constant[Count];
  int32_t linear[Count];
  int32_t square[Count];

  constexpr explicit Columns(const std::array<Quadratic, Count>& segments) {
    for (size_t i = 0; i < Count; ++i) {
      constant[i] = segments[i].constant;
      linear[i] = segments[i].linear;
      square[i] = segments[i].square;
    }
  }

  // Exact, as the sum has about 40 bits.
  [[gnu::always_inline]] double evaluate(int32_t segment, double weight, int32_t place,
                                         int32_t squared) const {
    return constant[segment] * weight + static_cast<double>(linear[segment]) * place +
           static_cast<double>(square[segment]) * squared;
  }
};

constexpr Columns kRcpColumns(kRcpSegments);
constexpr Columns kRsqrtColumns(kRsqrtSegments);
constexpr Columns kEx2Columns(kEx2Segments);
constexpr Columns kTanhColumns(kTanhSegments);

// Bits 0 and 1 would add nothing.
[[gnu::always_inline]] inline int32_t lane_square(int32_t place) {
  int32_t sum = 0;
#pragma GCC unroll 16
  for (int bit = 2; bit < kPlaceBits; ++bit) sum += -(place >> bit & 1) & place >> (kPlaceBits + 1 - bit);
  return sum >> 1;
}

// The bits of floor(significand) * 2^exponent, or 0 if that is subnormal.
[[gnu::always_inline]] inline int32_t scaled_bits(double significand, int32_t exponent) {
  const int32_t bits = float_bits(static_cast<float>(static_cast<int32_t>(significand)));
  const int32_t field = (bits >> 23) + exponent;
  return blend(field <= 0, 0, field << 23 | (bits & kFractionField));
}

[[gnu::always_inline]] inline int32_t rcp_bits(int32_t bits) {
  const int32_t size = bits & kF32MagnitudeMask;
  const int32_t place = bits & kPlaceMask >> 1;
  const int32_t segment = (bits & kFractionField) >> (kPlaceBits - 1);
  const double sum = kRcpColumns.evaluate(segment, 0x1p13, place, lane_square(2 * place)) + kRcpBias;
  // An infinity needs no rule of its own: its result underflows.
  const int32_t result = scaled_bits(sum * 0x1p-15, -24 - ((size >> 23) - 127));
  return blend(size > kF32InfinityBits, kNanBits,
               blend(size < kF32SmallestNormalBits, kF32InfinityBits, result) | (bits ^ size));
}

[[gnu::always_inline]] inline int32_t rsqrt_bits(int32_t bits) {
  const int32_t size = bits & kF32MagnitudeMask;
  const int32_t exponent = (size >> 23) - 127;
  const int32_t argument = (exponent & 1) << 23 | (bits & kFractionField);
  const int32_t place = argument & kPlaceMask;
  const double sum =
      kRsqrtColumns.evaluate(argument >> kPlaceBits, 0x1p14, place, 4 * lane_square(place)) + kRsqrtBias;
  int32_t result = scaled_bits(sum * 0x1p-16, -24 - (exponent >> 1));
  result = blend(argument == 0, (127 - (exponent >> 1)) << 23, result);
  result = blend(bits == kF32InfinityBits, 0, result);
  result = blend(static_cast<uint32_t>(bits) > kF32InfinityBits, kNanBits, result);
  return blend(size < kF32SmallestNormalBits, kF32InfinityBits | (bits ^ size), result);
}

[[gnu::always_inline]] inline int32_t ex2_bits(int32_t bits) {
  const int32_t size = bits & kF32MagnitudeMask;
  const bool in_range = size < float_bits(128);
  const auto fixed = static_cast<int32_t>(bits_float(blend(in_range, size, 0)) * 0x1p23F);
  const int32_t argument = blend(bits < 0, blend((fixed & kFractionField) == 0, -fixed, ~fixed), fixed);
  const int32_t place = argument & kPlaceMask;
  const int32_t segment = (argument & kFractionField) >> kPlaceBits;
  const double sum = kEx2Columns.evaluate(segment, 0x1p13, place, lane_square(place)) + kEx2Bias;
  const int32_t result = scaled_bits(sum * 0x1p-15, (argument >> 23) - 23);
  return blend(size > kF32InfinityBits, kNanBits,
               blend(in_range, result, blend(bits < 0, 0, kF32InfinityBits)));
}

[[gnu::always_inline]] inline int32_t tanh_bits(int32_t bits) {
  const int32_t size = bits & kF32MagnitudeMask;
  const int32_t binade = (size >> 23) - 127 - kLowestTanhExponent;
  const int32_t row = blend(static_cast<uint32_t>(binade) < kTanhBinades.size(), binade, 0);
  const int32_t argument = (bits & kFractionField) >> kTanhBinades[row].shift;
  const int32_t place = argument & kPlaceMask;
  const int32_t segment = kTanhBinades[row].first_segment + (argument >> kPlaceBits);
  const double sum = kTanhColumns.evaluate(segment, 0x1p15, place, 2 * lane_square(place)) * 0x1p-39;
  // Clearing the bits that a float lacks cuts the sum to 24 significant ones.
  const auto cut = __builtin_bit_cast(double, __builtin_bit_cast(int64_t, sum) & -(int64_t{1} << 29));
  const int32_t result = blend(size >= float_bits(8), float_bits(1), float_bits(static_cast<float>(cut)));
  return blend(size > kF32InfinityBits, kNanBits, blend(binade < 0, size, result) | (bits ^ size));
}

template <int32_t (*Function)(int32_t)>
[[gnu::always_inline]] inline void map_bits(float* values, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) values[i] = bits_float(Function(float_bits(values[i])));
}

MOECHECK_VECTORIZED
void rcp_run(float* values, size_t count) { map_bits<rcp_bits>(values, count); }
MOECHECK_VECTORIZED
void rsqrt_run(float* values, size_t count) { map_bits<rsqrt_bits>(values, count); }
MOECHECK_VECTORIZED
void ex2_run(float* values, size_t count) { map_bits<ex2_bits>(values, count); }
MOECHECK_VECTORIZED
void tanh_run(float* values, size_t count) { map_bits<tanh_bits>(values, count); }

}  // namespace

void rcp(std::span<float> values) { rcp_run(values.data(), values.size()); }
void rsqrt(std::span<float> values) { rsqrt_run(values.data(), values.size()); }
void ex2(std::span<float> values) { ex2_run(values.data(), values.size()); }
void tanh(std::span<float> values) { tanh_run(values.data(), values.size()); }

}  // namespace moecheck::nvidia
