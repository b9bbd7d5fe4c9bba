// Element formats as data, with the one encoder and decoder that serve them all.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "reference/core/tensor.h"

namespace moecheck {

enum class FormatKind : uint8_t { Float, Integer, Unsigned, PowerOfTwo };

enum class Specials : uint8_t {
  None,
  Ieee,               // the top exponent holds infinities and NaNs
  TopCodeIsNan,       // no infinity
  NegativeZeroIsNan,  // no infinity, no -0
};

// Formats are compared by address: use the constants below.
struct Format {
  std::string_view name;
  FormatKind kind;
  int bits;
  int mantissa_bits;
  int bias;
  Specials specials;
  DType storage;

  constexpr int min_exponent() const { return kind == FormatKind::PowerOfTwo ? -bias : 1 - bias; }
  constexpr bool packed() const { return bits == 4; }  // two codes in a byte, low nibble first
};

inline constexpr Format kF32{"f32", FormatKind::Float, 32, 23, 127, Specials::Ieee, DType::F32};
inline constexpr Format kBf16{"bf16", FormatKind::Float, 16, 7, 127, Specials::Ieee, DType::BF16};
inline constexpr Format kFp16{"fp16", FormatKind::Float, 16, 10, 15, Specials::Ieee, DType::F16};
inline constexpr Format kE4m3{"e4m3fn", FormatKind::Float, 8, 3, 7, Specials::TopCodeIsNan, DType::U8};
inline constexpr Format kE4m3Fnuz{"e4m3fnuz", FormatKind::Float,           8,        3,
                                  8,          Specials::NegativeZeroIsNan, DType::U8};
inline constexpr Format kE5m2{"e5m2", FormatKind::Float, 8, 2, 15, Specials::Ieee, DType::U8};
inline constexpr Format kE5m2Fnuz{"e5m2fnuz", FormatKind::Float,           8,        2,
                                  16,         Specials::NegativeZeroIsNan, DType::U8};
inline constexpr Format kE2m3{"e2m3", FormatKind::Float, 6, 3, 1, Specials::None, DType::U8};
inline constexpr Format kE3m2{"e3m2", FormatKind::Float, 6, 2, 3, Specials::None, DType::U8};
inline constexpr Format kE2m1{"e2m1", FormatKind::Float, 4, 1, 1, Specials::None, DType::U8};
inline constexpr Format kE8m0{"e8m0", FormatKind::PowerOfTwo, 8, 0, 127, Specials::TopCodeIsNan, DType::U8};
inline constexpr Format kInt8{"int8", FormatKind::Integer, 8, 0, 0, Specials::None, DType::I8};
inline constexpr Format kInt4{"int4", FormatKind::Integer, 4, 0, 0, Specials::None, DType::U8};
inline constexpr Format kUint4{"uint4", FormatKind::Unsigned, 4, 0, 0, Specials::None, DType::U8};

std::span<const Format* const> all_formats();
// Besides a format's own name, this takes "e4m3" for e4m3fn, and long names such as "bfloat16".
const Format& find_format(std::string_view name);
// The format of a tensor of F32, BF16 or F16.
const Format& float_format(DType dtype);

// Ignored by formats that cannot overflow to anything but their largest value.
enum class Overflow : uint8_t { Saturate, InfinityOrNan };
// Directions are those of the magnitude. For e8m0, NearestEven sends 1.5 * 2^k up.
enum class Rounding : uint8_t { NearestEven, NearestAway, TowardZero, AwayFromZero };

float decode(const Format& format, uint32_t code);
// One rounding, from the exact `value`.
uint32_t encode(const Format& format, double value, Overflow overflow = Overflow::InfinityOrNan,
                Rounding rounding = Rounding::NearestEven);
float max_value(const Format& format);

// `value` rounded to the nearest even value of `format`.
float round_to(const Format& format, double value);
// Rounds many values in place, at vector speed.
void round_all(const Format& format, std::span<float> values);

// The distance between neighbouring values of `format` at the magnitude of `value`.
double ulp(const Format& format, double value);

}  // namespace moecheck
