#include "reference/formats/format.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

constexpr std::array<const Format*, 14> kFormats{&kF32,  &kBf16,     &kFp16, &kE4m3, &kE4m3Fnuz,
                                                 &kE5m2, &kE5m2Fnuz, &kE2m3, &kE3m2, &kE2m1,
                                                 &kE8m0, &kInt8,     &kInt4, &kUint4};

struct Alias {
  std::string_view name;
  const Format* format;
};
constexpr std::array<Alias, 6> kAliases{{{"e4m3", &kE4m3},
                                         {"bfloat16", &kBf16},
                                         {"float16", &kFp16},
                                         {"f16", &kFp16},
                                         {"float32", &kF32},
                                         {"fp32", &kF32}}};

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

uint32_t sign_bit(const Format& format) { return uint32_t{1} << (format.bits - 1); }

uint32_t infinity_code(const Format& format) {
  return sign_bit(format) - (uint32_t{1} << format.mantissa_bits);
}

uint32_t largest_code(const Format& format) {
  if (format.specials == Specials::Ieee) return infinity_code(format) - 1;
  return sign_bit(format) - (format.specials == Specials::TopCodeIsNan ? 2 : 1);
}

int top_exponent(const Format& format) {
  return static_cast<int>(largest_code(format) >> format.mantissa_bits) - format.bias;
}

// Formats with no NaN give their largest value, as CUDA's conversions do.
uint32_t nan_code(const Format& format) {
  return format.specials == Specials::NegativeZeroIsNan ? sign_bit(format) : sign_bit(format) - 1;
}

double round_magnitude(double magnitude, Rounding rounding) {
  const double below = std::floor(magnitude);
  const double excess = magnitude - below;
  bool up = false;
  switch (rounding) {
    case Rounding::NearestEven:
      up = excess > 0.5 || (excess == 0.5 && std::fmod(below, 2) == 1);
      break;
    case Rounding::NearestAway:
      up = excess >= 0.5;
      break;
    case Rounding::TowardZero:
      break;
    case Rounding::AwayFromZero:
      up = excess > 0;
      break;
  }
  return up ? below + 1 : below;
}

int stored_exponent(const Format& format, double magnitude) {
  return magnitude == 0 ? format.min_exponent() : std::max(std::ilogb(magnitude), format.min_exponent());
}

uint32_t encode_float(const Format& format, double value, Overflow overflow, Rounding rounding) {
  if (std::isnan(value)) return nan_code(format);
  const uint32_t sign = std::signbit(value) ? sign_bit(format) : 0;
  const double magnitude = std::fabs(value);
  if (!std::isinf(magnitude)) {
    // Codes count steps of one ulp, so a carry out of the mantissa lands in the exponent by itself.
    const int exponent = stored_exponent(format, magnitude);
    const double steps = round_magnitude(std::ldexp(magnitude, format.mantissa_bits - exponent), rounding);
    const double code = std::ldexp(exponent - format.min_exponent(), format.mantissa_bits) + steps;
    if (code == 0 && format.specials == Specials::NegativeZeroIsNan) return 0;
    if (code <= largest_code(format)) return sign | static_cast<uint32_t>(code);
  }
  if (overflow == Overflow::Saturate || format.specials == Specials::None) return sign | largest_code(format);
  return format.specials == Specials::Ieee ? sign | infinity_code(format) : nan_code(format);
}

uint32_t encode_integer(const Format& format, double value, Rounding rounding) {
  if (std::isnan(value)) return 0;
  const double highest = max_value(format);
  const double lowest = format.kind == FormatKind::Integer ? -highest - 1 : 0;
  const double clamped = std::clamp(value, lowest, highest);
  const auto integer =
      static_cast<int32_t>(std::copysign(round_magnitude(std::fabs(clamped), rounding), clamped));
  return static_cast<uint32_t>(integer) & (2 * sign_bit(format) - 1);
}

uint32_t encode_power_of_two(const Format& format, double value, Overflow overflow, Rounding rounding) {
  const uint32_t nan = 2 * sign_bit(format) - 1;
  if (std::isnan(value)) return nan;
  const double magnitude = std::fabs(value);
  if (magnitude <= std::ldexp(1.0, format.min_exponent())) return 0;
  // PyTorch rounds the bits of an fp32, which sends every larger subnormal up.
  if (rounding == Rounding::NearestEven && magnitude < std::ldexp(2.0, format.min_exponent())) return 1;
  int code = static_cast<int>(nan);
  if (!std::isinf(magnitude)) {
    const int exponent = std::ilogb(magnitude);
    const double significand = round_magnitude(std::ldexp(magnitude, -exponent), rounding);
    code = exponent + format.bias + (significand == 2 ? 1 : 0);
  }
  return std::min(static_cast<uint32_t>(code), overflow == Overflow::Saturate ? nan - 1 : nan);
}

float decode_float(const Format& format, uint32_t code) {
  const uint32_t magnitude = code & (sign_bit(format) - 1);
  const float sign = (code & sign_bit(format)) != 0 ? -1.0F : 1.0F;
  if (format.specials == Specials::NegativeZeroIsNan && code == sign_bit(format)) return kNan;
  if (magnitude > largest_code(format)) {
    const bool infinite = format.specials == Specials::Ieee && magnitude == infinity_code(format);
    return infinite ? sign * kInfinity : kNan;
  }
  const int exponent_field = static_cast<int>(magnitude >> format.mantissa_bits);
  const uint32_t hidden_bit = uint32_t{1} << format.mantissa_bits;
  const uint32_t significand = (magnitude & (hidden_bit - 1)) | (exponent_field > 0 ? hidden_bit : 0);
  const int exponent = std::max(exponent_field, 1) - format.bias - format.mantissa_bits;
  return sign * static_cast<float>(std::ldexp(significand, exponent));
}

}  // namespace

std::span<const Format* const> all_formats() { return kFormats; }

const Format& find_format(std::string_view name) {
  for (const Alias& alias : kAliases) {
    if (same_name(alias.name, name)) return *alias.format;
  }
  std::vector<std::string> known;
  for (const Format* format : kFormats) {
    if (same_name(format->name, name)) return *format;
    known.emplace_back(format->name);
  }
  refuse_unknown("number format", name, known);
}

const Format& float_format(DType dtype) {
  for (const Format* format : {&kF32, &kBf16, &kFp16}) {
    if (format->storage == dtype) return *format;
  }
  refuse("a tensor of {} was given where F32, BF16 or F16 is needed", to_string(dtype));
}

float decode(const Format& format, uint32_t code) {
  switch (format.kind) {
    case FormatKind::Float:
      return decode_float(format, code);
    case FormatKind::Integer:
      return static_cast<float>(static_cast<int32_t>(code << (32 - format.bits)) >> (32 - format.bits));
    case FormatKind::Unsigned:
      return static_cast<float>(code);
    case FormatKind::PowerOfTwo:
      break;
  }
  if (code == 2 * sign_bit(format) - 1) return kNan;
  return static_cast<float>(std::ldexp(1.0, static_cast<int>(code) - format.bias));
}

uint32_t encode(const Format& format, double value, Overflow overflow, Rounding rounding) {
  if (format.kind == FormatKind::Float) return encode_float(format, value, overflow, rounding);
  if (format.kind == FormatKind::PowerOfTwo) return encode_power_of_two(format, value, overflow, rounding);
  return encode_integer(format, value, rounding);
}

float max_value(const Format& format) {
  switch (format.kind) {
    case FormatKind::Float:
    case FormatKind::Integer:
      return decode(format, largest_code(format));
    case FormatKind::Unsigned:
      return decode(format, 2 * sign_bit(format) - 1);
    case FormatKind::PowerOfTwo:
      break;
  }
  return decode(format, 2 * sign_bit(format) - 2);
}

float round_to(const Format& format, double value) {
  // Normal numbers below the top binade need only a rounding of the double's own bits.
  const auto bits = std::bit_cast<uint64_t>(value);
  const int exponent = static_cast<int>((bits >> 52) & 0x7FF) - 1023;
  if (format.kind == FormatKind::Float && exponent >= format.min_exponent() &&
      exponent < top_exponent(format)) {
    const int dropped = 52 - format.mantissa_bits;
    const uint64_t below_half = (uint64_t{1} << (dropped - 1)) - 1;
    const uint64_t rounded = (bits + below_half + ((bits >> dropped) & 1)) >> dropped << dropped;
    return static_cast<float>(std::bit_cast<double>(rounded));
  }
  if (bits == 0 && format.kind == FormatKind::Float) return 0;
  return decode(format, encode(format, value));
}

double ulp(const Format& format, double value) {
  if (format.kind == FormatKind::Integer || format.kind == FormatKind::Unsigned) return 1;
  if (!std::isfinite(value)) return std::numeric_limits<double>::infinity();
  return std::ldexp(1.0, stored_exponent(format, std::fabs(value)) - format.mantissa_bits);
}

}  // namespace moecheck
