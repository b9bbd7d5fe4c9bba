#include "harness/verdicts/float_rows.h"

#include <algorithm>
#include <cmath>

#include "reference/core/huge_pages.h"
#include "reference/formats/format.h"

namespace moecheck {
namespace {

constexpr int64_t kTileRows = 4;
constexpr int32_t kSignBit = ~kF32MagnitudeMask;

// Clang ignores the alignment if the attributes follow the type.
using Floats [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
using FloatBits [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = int32_t;

// Lane i of `sums` gets the sum of the lanes of v[i].
[[gnu::always_inline]] inline void add_lanes(const Floats (&v)[kFloatLanes], Floats& sums) {
  Floats pairs[4];
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) {
    pairs[i] = __builtin_shufflevector(v[2 * i], v[2 * i + 1], 0, 2, 8, 10, 4, 6, 12, 14) +
               __builtin_shufflevector(v[2 * i], v[2 * i + 1], 1, 3, 9, 11, 5, 7, 13, 15);
  }
  Floats quads[2];
#pragma GCC unroll 2
  for (int64_t i = 0; i < 2; ++i) {
    quads[i] = __builtin_shufflevector(pairs[2 * i], pairs[2 * i + 1], 0, 2, 8, 10, 4, 6, 12, 14) +
               __builtin_shufflevector(pairs[2 * i], pairs[2 * i + 1], 1, 3, 9, 11, 5, 7, 13, 15);
  }
  sums = __builtin_shufflevector(quads[0], quads[1], 0, 1, 2, 3, 8, 9, 10, 11) +
         __builtin_shufflevector(quads[0], quads[1], 4, 5, 6, 7, 12, 13, 14, 15);
}

// Four rows of `a` by `b_rows` rows of `b`, two at a time.
MOECHECK_VECTORIZED
void dot_tiles(const float* a, const float* b, int64_t b_rows, int64_t stride, float* out,
               int64_t out_stride) {
  for (int64_t n = 0; n < b_rows; n += 2) {
    Floats partial[kFloatLanes] = {};
    for (int64_t c = 0; c < stride; c += kFloatLanes) {
      const Floats even = *reinterpret_cast<const Floats*>(b + n * stride + c);
      const Floats odd = *reinterpret_cast<const Floats*>(b + (n + 1) * stride + c);
#pragma GCC unroll 4
      for (int64_t m = 0; m < kTileRows; ++m) {
        const Floats values = *reinterpret_cast<const Floats*>(a + m * stride + c);
        partial[2 * m] += values * even;
        partial[2 * m + 1] += values * odd;
      }
    }
    Floats sums;
    add_lanes(partial, sums);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kFloatLanes; ++i) out[i / 2 * out_stride + n + i % 2] = sums[i];
  }
}

// `parameter` is the factor of Square and the limit of Subnormal. For RoundingError, `rounded` holds D(v).
MOECHECK_VECTORIZED
void map_values(View view, float parameter, const float* rounded, float* out, int64_t count) {
  for (int64_t i = 0; i < count; i += kFloatLanes) {
    const Floats values = *reinterpret_cast<const Floats*>(out + i);
    const FloatBits bits = reinterpret_cast<FloatBits>(values);
    const FloatBits magnitudes = bits & kF32MagnitudeMask;
    Floats& result = *reinterpret_cast<Floats*>(out + i);
    if (view == View::Square) {
      result = (values * parameter) * (values * parameter);
    } else if (view == View::Sign) {
      result = reinterpret_cast<Floats>(((bits & kSignBit) | float_bits(1)) & (magnitudes != 0));
    } else if (view == View::Magnitude) {
      result = reinterpret_cast<Floats>(magnitudes);
    } else if (view == View::RoundingError) {
      result = *reinterpret_cast<const Floats*>(rounded + i) - values;
    } else if (view == View::Subnormal) {
      result = reinterpret_cast<Floats>(bits & (magnitudes < float_bits(parameter)));
    }
  }
}

MOECHECK_VECTORIZED
int32_t largest_magnitude_bits(const float* values, int64_t count) {
  FloatBits largest = {};
  for (int64_t i = 0; i < count; i += kFloatLanes) {
    const FloatBits magnitudes = *reinterpret_cast<const FloatBits*>(values + i) & kF32MagnitudeMask;
    largest = magnitudes > largest ? magnitudes : largest;
  }
  int32_t result = 0;
  for (int lane = 0; lane < kFloatLanes; ++lane) result = std::max<int32_t>(result, +largest[lane]);
  return result;
}

MOECHECK_VECTORIZED
void add_values(const float* source, float* target, int64_t count) {
  for (int64_t i = 0; i < count; i += kFloatLanes) {
    *reinterpret_cast<Floats*>(target + i) += *reinterpret_cast<const Floats*>(source + i);
  }
}

MOECHECK_VECTORIZED
void add_signed(const float* sizes, const uint32_t* keys, int draw, float factor, float* target,
                int64_t count) {
  for (int64_t i = 0; i < count; i += kFloatLanes) {
    const FloatBits signs = (*reinterpret_cast<const FloatBits*>(keys + i) << (31 - draw)) & kSignBit;
    Floats& sum = *reinterpret_cast<Floats*>(target + i);
    sum = sum * factor + reinterpret_cast<Floats>(*reinterpret_cast<const FloatBits*>(sizes + i) ^ signs);
  }
}

}  // namespace

FloatRows::FloatRows(int64_t rows, int64_t cols)
    : rows_(rows),
      cols_(cols),
      stride_(round_up(cols, kFloatLanes)),
      blocks_(
          vector_on_huge_pages<Block>(element_count({round_up(rows, kTileRows), stride_ / kFloatLanes}))) {}

bool FloatRows::all_zero() const { return largest_magnitude_bits(data(0), rows_ * stride_) == 0; }

void dot_rows(const FloatRows& a, const FloatRows& b, FloatRows& out, int64_t first) {
  for (int64_t m = 0; m < a.rows(); m += kTileRows) {
    dot_tiles(a.data(m), b.data(0), b.rows(), a.stride(), out.data(m) + first, out.stride());
  }
}

FloatRows view_of(FloatRows values, View view, const Format& dtype) {
  const float smallest_normal = std::ldexp(1.0F, dtype.min_exponent());
  std::vector<float> rounded;
  for (int64_t row = 0; row < values.rows(); ++row) {
    if (view == View::RoundingError) {
      rounded.assign(values.data(row), values.data(row + 1));
      round_all(dtype, rounded);
    }
    const float parameter = view == View::Square ? 1 / row_unit(values, row) : smallest_normal;
    map_values(view, parameter, rounded.data(), values.data(row), values.stride());
  }
  return values;
}

float row_unit(const FloatRows& values, int64_t row) {
  const int32_t exponent = largest_magnitude_bits(values.data(row), values.stride()) & kF32InfinityBits;
  return exponent == kF32InfinityBits ? 1 : bits_float(std::max(exponent, kF32SmallestNormalBits));
}

void add_rows(const FloatRows& source, int64_t from, FloatRows& target, int64_t to, int64_t count) {
  add_values(source.data(from), target.data(to), count * source.stride());
}

ErrorSources::ErrorSources(int64_t count) : sizes_(round_up(count, kFloatLanes)), keys_(sizes_.size()) {}

void ErrorSources::add_draws(int draws, FloatRows& target, int64_t first, float factor) const {
  for (int draw = 0; draw < draws; ++draw) {
    add_signed(sizes_.data(), keys_.data(), draw, factor, target.data(first + draw), target.stride());
  }
}

}  // namespace moecheck
