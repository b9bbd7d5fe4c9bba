#include "numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

namespace cpu_backend {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A floating-point type with less range than fp32.
struct Minifloat {
  int fraction_bits;
  int least_exponent;  // of a normal number
  uint32_t sign_bit;
  uint32_t nan_code;
  float largest;
};

constexpr Minifloat kFp16{10, -14, 0x8000, 0x7E00, 65504};
constexpr Minifloat kE4m3{3, -6, 0x80, 0x7F, 448};
constexpr Minifloat kE4m3Fnuz{3, -7, 0x80, 0x80, 240};
constexpr Minifloat kE2m1{1, 0, 0x8, 0x7, 6};

const Minifloat& minifloat(Type type) {
  if (type == Type::Fp16) return kFp16;
  if (type == Type::E2m1) return kE2m1;
  return type == Type::E4m3 ? kE4m3 : kE4m3Fnuz;
}

float power_of_two(int exponent) { return std::bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23); }

int binade(const Minifloat& format, float magnitude) {
  return std::max(static_cast<int>(std::bit_cast<uint32_t>(magnitude) >> 23) - 127, format.least_exponent);
}

// Adding a number whose last bit is worth one step of the format makes the processor round to that step.
float nearest_magnitude(const Minifloat& format, float magnitude) {
  const float anchor = power_of_two(binade(format, magnitude) + 23 - format.fraction_bits);
  return (magnitude + anchor) - anchor;
}

float nearest_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? kNan : std::bit_cast<float>((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000);
}

// `value` is one of the type's.
uint32_t code_of(Type type, float value) {
  if (type == Type::Bf16) return std::bit_cast<uint32_t>(value) >> 16;
  if (type == Type::Int8) return static_cast<uint8_t>(static_cast<int>(value));
  const Minifloat& format = minifloat(type);
  if (std::isnan(value)) return format.nan_code;
  const float magnitude = std::min(std::abs(value), 65536.0F);  // fp16's infinity has the code of 2^16
  const int exponent = binade(format, magnitude);
  const uint32_t code = ((exponent - format.least_exponent) << format.fraction_bits) +
                        static_cast<uint32_t>(magnitude * power_of_two(format.fraction_bits - exponent));
  const bool negative = std::signbit(value) && (code != 0 || type != Type::E4m3Fnuz);
  return negative ? code | format.sign_bit : code;
}

// Counts up from zero in steps that double with each binade.
std::vector<float> values_by_code(const Minifloat& format) {
  std::vector<float> values(size_t{2} * format.sign_bit);
  float value = 0;
  for (uint32_t code = 0; code < format.sign_bit; ++code) {
    const bool infinite = &format == &kFp16 && value == 65536;
    values[code] = value <= format.largest ? value : (infinite ? kInfinity : kNan);
    values[code | format.sign_bit] = -values[code];
    value += power_of_two(binade(format, value) - format.fraction_bits);
  }
  if (&format == &kE4m3Fnuz) values[format.nan_code] = kNan;
  return values;
}

const float* table(Type type) {
  static const std::vector<float> fp16 = values_by_code(kFp16);
  static const std::vector<float> e4m3 = values_by_code(kE4m3);
  static const std::vector<float> e4m3_fnuz = values_by_code(kE4m3Fnuz);
  static const std::vector<float> e2m1 = values_by_code(kE2m1);
  static const std::vector<float> uint4{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  if (type == Type::Fp16) return fp16.data();
  if (type == Type::E4m3) return e4m3.data();
  if (type == Type::E4m3Fnuz) return e4m3_fnuz.data();
  return type == Type::E2m1 ? e2m1.data() : uint4.data();
}

template <typename Code, typename Decode>
void decode(const void* array, int64_t first, std::span<float> values, Decode decode_one) {
  const Code* codes = static_cast<const Code*>(array) + first;
  std::transform(codes, codes + values.size(), values.begin(), decode_one);
}

void decode_nibbles(const float* by_code, const uint8_t* bytes, int64_t first, std::span<float> values) {
  size_t i = 0;
  bytes += first / 2;
  if (first % 2 != 0 && !values.empty()) values[i++] = by_code[*bytes++ >> 4];
  for (; i + 1 < values.size(); i += 2, ++bytes) {
    values[i] = by_code[*bytes & 15];
    values[i + 1] = by_code[*bytes >> 4];
  }
  if (i < values.size()) values[i] = by_code[*bytes & 15];
}

}  // namespace

float nearest(Type type, float value) {
  if (type == Type::F32) return value;
  if (type == Type::Bf16) return nearest_bf16(value);
  if (type == Type::Int8) return std::nearbyint(std::fmax(-128.0F, std::fmin(value, 127.0F)));
  const Minifloat& format = minifloat(type);
  if (std::isnan(value)) return type == Type::E2m1 ? format.largest : kNan;
  if (type == Type::Fp16 && std::abs(value) >= 65520) return std::copysign(kInfinity, value);
  return std::copysign(nearest_magnitude(format, std::min(std::abs(value), format.largest)), value);
}

void round_each(Type type, std::span<float> values) {
  if (type == Type::Bf16) {  // a loop that the compiler can vectorize
    for (float& value : values) value = nearest_bf16(value);
    return;
  }
  for (float& value : values) value = nearest(type, value);
}

void load(Type type, const void* array, int64_t first, std::span<float> values) {
  const float* by_code = table(type);
  const auto look_up = [by_code](uint16_t code) { return by_code[code]; };
  switch (type) {
    case Type::F32:
      return decode<float>(array, first, values, [](float value) { return value; });
    case Type::Bf16:
      return decode<uint16_t>(array, first, values,
                              [](uint32_t code) { return std::bit_cast<float>(code << 16); });
    case Type::Fp16:
      return decode<uint16_t>(array, first, values, look_up);
    case Type::E4m3:
    case Type::E4m3Fnuz:
      return decode<uint8_t>(array, first, values, look_up);
    case Type::E8m0:
      return decode<uint8_t>(array, first, values, [](int code) {
        return code == 255 ? kNan : (code == 0 ? 0x1p-127F : power_of_two(code - 127));
      });
    case Type::Int8:
      return decode<int8_t>(array, first, values, [](int8_t code) { return static_cast<float>(code); });
    case Type::E2m1:
    case Type::Uint4:
      return decode_nibbles(by_code, static_cast<const uint8_t*>(array), first, values);
  }
}

float load(Type type, const void* array, int64_t index) {
  float value = 0;
  load(type, array, index, {&value, 1});
  return value;
}

void store(Type type, std::span<const float> values, void* array, int64_t first) {
  auto* bytes = static_cast<uint8_t*>(array);
  int64_t at = first;
  for (const float value : values) {
    if (type == Type::F32) {
      static_cast<float*>(array)[at] = value;
    } else if (type == Type::E8m0) {
      bytes[at] = std::bit_cast<uint32_t>(value) >> 23;
    } else if (const uint32_t code = code_of(type, nearest(type, value)); type == Type::E2m1) {
      bytes[at / 2] = at % 2 == 0 ? code : bytes[at / 2] | (code << 4);
    } else if (type == Type::Bf16 || type == Type::Fp16) {
      static_cast<uint16_t*>(array)[at] = code;
    } else {
      bytes[at] = code;
    }
    ++at;
  }
}

}  // namespace cpu_backend
