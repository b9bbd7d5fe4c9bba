#include "numbers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "wide_loops.h"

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
  float overflow = kNan;  // from which values round to infinity; NaN if none does
  float for_nan = kNan;
};

constexpr Minifloat kFp16{10, -14, 0x8000, 0x7E00, 65504, 65520};
constexpr Minifloat kE4m3{3, -6, 0x80, 0x7F, 448};
constexpr Minifloat kE4m3Fnuz{3, -7, 0x80, 0x80, 240};
constexpr Minifloat kE2m1{1, 0, 0x8, 0x7, 6, kNan, 6};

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

// Without a branch, so that a loop over it is vectorized.
float nearest_minifloat(const Minifloat& format, float value) {
  const float rounded = nearest_magnitude(format, std::min(format.largest, std::abs(value)));
  const float result = std::copysign(std::abs(value) >= format.overflow ? kInfinity : rounded, value);
  return std::isnan(value) ? format.for_nan : result;
}

// The magnitude of a code without its sign, as if no code stood for NaN or infinity.
float magnitude_of(const Minifloat& format, uint32_t code) {
  const auto normal = std::bit_cast<float>((code << (23 - format.fraction_bits)) +
                                           (static_cast<uint32_t>(126 + format.least_exponent) << 23));
  const float subnormal = static_cast<float>(static_cast<int32_t>(code)) *
                          power_of_two(format.least_exponent - format.fraction_bits);
  return code >> format.fraction_bits == 0 ? subnormal : normal;
}

float value_of(const Minifloat& format, uint32_t code) {
  const float magnitude = magnitude_of(format, code & (format.sign_bit - 1));
  const float special = magnitude == 65536 ? kInfinity : kNan;
  const float value = magnitude > format.largest ? special : magnitude;
  return (code & format.sign_bit) != 0 ? -value : value;
}

using NibblePairs = std::array<std::array<float, 2>, 256>;

NibblePairs nibble_pairs(Type type) {
  const auto value = [type](uint32_t code) {
    return type == Type::E2m1 ? value_of(kE2m1, code) : static_cast<float>(code);
  };
  NibblePairs pairs{};
  for (uint32_t byte = 0; byte < pairs.size(); ++byte) pairs[byte] = {value(byte & 15), value(byte >> 4)};
  return pairs;
}

template <typename Code, typename Decode>
[[gnu::always_inline]] inline void decode(const void* array, int64_t first, std::span<float> values,
                                          Decode decode_one) {
  const Code* __restrict codes = static_cast<const Code*>(array) + first;
  for (size_t i = 0; i < values.size(); ++i) values[i] = decode_one(codes[i]);
}

void decode_nibbles(Type type, const uint8_t* bytes, int64_t first, std::span<float> values) {
  static const NibblePairs e2m1 = nibble_pairs(Type::E2m1);
  static const NibblePairs uint4 = nibble_pairs(Type::Uint4);
  const NibblePairs& pairs = type == Type::E2m1 ? e2m1 : uint4;
  size_t i = 0;
  bytes += first / 2;
  if (first % 2 != 0 && !values.empty()) values[i++] = pairs[*bytes++][1];
  for (; i + 1 < values.size(); i += 2, ++bytes)
    std::memcpy(&values[i], pairs[*bytes].data(), 2 * sizeof(float));
  if (i < values.size()) values[i] = pairs[*bytes][0];
}

WIDE_LOOPS void decode_all(Type type, const void* array, int64_t first, std::span<float> values) {
  switch (type) {
    case Type::F32:
      return decode<float>(array, first, values, [](float value) { return value; });
    case Type::Bf16:
      return decode<uint16_t>(array, first, values,
                              [](uint32_t code) { return std::bit_cast<float>(code << 16); });
    case Type::Fp16:
      return decode<uint16_t>(array, first, values, [](uint32_t code) { return value_of(kFp16, code); });
    case Type::E4m3:
      return decode<uint8_t>(array, first, values, [](uint32_t code) { return value_of(kE4m3, code); });
    case Type::E4m3Fnuz:
      return decode<uint8_t>(array, first, values, [](uint32_t code) {
        return code == kE4m3Fnuz.nan_code ? kNan : value_of(kE4m3Fnuz, code);
      });
    case Type::E8m0:
      return decode<uint8_t>(array, first, values, [](int code) {
        return code == 255 ? kNan : (code == 0 ? 0x1p-127F : power_of_two(code - 127));
      });
    case Type::Int8:
      return decode<int8_t>(array, first, values, [](int8_t code) { return static_cast<float>(code); });
    case Type::E2m1:
    case Type::Uint4:
      return decode_nibbles(type, static_cast<const uint8_t*>(array), first, values);
  }
}

WIDE_LOOPS void round_floats(Type type, std::span<float> values) {
  if (type == Type::Bf16) {
    for (float& value : values) value = nearest_bf16(value);
    return;
  }
  const Minifloat format = minifloat(type);
  for (float& value : values) value = nearest_minifloat(format, value);
}

}  // namespace

float nearest(Type type, float value) {
  if (type == Type::F32) return value;
  if (type == Type::Bf16) return nearest_bf16(value);
  if (type == Type::Int8) return std::nearbyint(std::fmax(-128.0F, std::fmin(value, 127.0F)));
  return nearest_minifloat(minifloat(type), value);
}

void round_each(Type type, std::span<float> values) {
  if (type == Type::Int8) {
    for (float& value : values) value = nearest(type, value);
  } else if (type != Type::F32) {
    round_floats(type, values);
  }
}

void load(Type type, const void* array, int64_t first, std::span<float> values) {
  decode_all(type, array, first, values);
}

float load(Type type, const void* array, int64_t index) {
  float value = 0;
  load(type, array, index, {&value, 1});
  return value;
}

void store(Type type, std::span<const float> values, void* array, int64_t first) {
  if (type == Type::F32) {
    std::ranges::copy(values, static_cast<float*>(array) + first);
    return;
  }
  if (type == Type::Bf16) {
    std::ranges::transform(values, static_cast<uint16_t*>(array) + first, [](float value) {
      return static_cast<uint16_t>(code_of(Type::Bf16, nearest_bf16(value)));
    });
    return;
  }
  auto* bytes = static_cast<uint8_t*>(array);
  int64_t at = first;
  for (const float value : values) {
    if (type == Type::E8m0) {
      bytes[at] = std::bit_cast<uint32_t>(value) >> 23;
    } else if (const uint32_t code = code_of(type, nearest(type, value)); type == Type::E2m1) {
      bytes[at / 2] = at % 2 == 0 ? code : bytes[at / 2] | (code << 4);
    } else if (type == Type::Fp16) {
      static_cast<uint16_t*>(array)[at] = code;
    } else {
      bytes[at] = code;
    }
    ++at;
  }
}

}  // namespace cpu_backend
