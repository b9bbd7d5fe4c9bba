// Number formats, in integer code that gives the same bits on the host and on every device.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIP__)
#define ANYWHERE __host__ __device__
#else
#define ANYWHERE
#endif

namespace hip_backend {

template <class T>
ANYWHERE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ANYWHERE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
ANYWHERE constexpr T ceil_div(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
ANYWHERE constexpr T round_up(T value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class To, class From>
ANYWHERE constexpr To as(From value) {
  return __builtin_bit_cast(To, value);
}

enum class Element : uint8_t { Bf16, Fp16, F32, E4m3, E4m3Fnuz, E2m1, Int8 };

ANYWHERE constexpr int bits_of(Element element) {
  if (element == Element::Bf16 || element == Element::Fp16) return 16;
  return element == Element::F32 ? 32 : element == Element::E2m1 ? 4 : 8;
}

// Of a floating-point element.
struct Encoding {
  int fraction_bits;
  int bias;
  uint32_t sign;
  uint32_t largest;   // the code of the largest finite value
  uint32_t overflow;  // what a larger one becomes: infinity, or `largest`
  uint32_t nan;
};

ANYWHERE constexpr Encoding encoding_of(Element element) {
  switch (element) {
    case Element::Bf16:
      return {7, 127, 0x8000, 0x7F7F, 0x7F80, 0x7FFF};
    case Element::Fp16:
      return {10, 15, 0x8000, 0x7BFF, 0x7C00, 0x7FFF};
    case Element::E4m3:
      return {3, 7, 0x80, 0x7E, 0x7E, 0x7F};
    case Element::E4m3Fnuz:
      return {3, 8, 0x80, 0x7F, 0x7F, 0x80};
    case Element::E2m1:
      return {1, 1, 0x8, 0x7, 0x7, 0x7};
    default:
      return {23, 127, 0x80000000, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF};
  }
}

inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr uint32_t kNanBits = 0x7FFFFFFF;

ANYWHERE constexpr uint32_t magnitude_bits(float value) { return as<uint32_t>(value) & 0x7FFFFFFF; }
ANYWHERE constexpr bool is_nan(float value) { return magnitude_bits(value) > kInfinityBits; }
ANYWHERE constexpr bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }
// For a normal result.
ANYWHERE constexpr float two_to(int exponent) { return as<float>((exponent + 127) << 23); }

// NaN stays.
ANYWHERE constexpr float clamped(float value, float lowest, float highest) {
  return value > highest ? highest : value < lowest ? lowest : value;
}

template <Element kElement>
ANYWHERE constexpr float decode(uint32_t code) {
  if constexpr (kElement == Element::Bf16) {
    return as<float>(code << 16);
  } else if constexpr (kElement == Element::Int8) {
    return static_cast<int8_t>(code);
  } else {
    constexpr Encoding kFormat = encoding_of(kElement);
    const uint32_t size = code & (kFormat.sign - 1);
    uint32_t bits = (size << (23 - kFormat.fraction_bits)) + ((127 - kFormat.bias) << 23);
    if (size >> kFormat.fraction_bits == 0)
      bits = as<uint32_t>(static_cast<float>(size) * two_to(1 - kFormat.bias - kFormat.fraction_bits));
    if (size > kFormat.largest) bits = size == kFormat.overflow ? kInfinityBits : kNanBits;
    if (kElement == Element::E4m3Fnuz && code == kFormat.nan) bits = kNanBits;
    return as<float>(bits | (size != code ? 0x80000000 : 0));
  }
}

// To nearest even. Formats without infinity saturate. A NaN becomes 0 in int8, and +6 in e2m1.
template <Element kElement>
ANYWHERE constexpr uint32_t encode(float value) {
  if constexpr (kElement == Element::Int8) {
    // Around this number floats are whole, and their low bits count in two's complement.
    return is_nan(value) ? 0 : as<uint32_t>(clamped(value, -128, 127) + 0x1.8p23F) & 0xFF;
  } else {
    constexpr Encoding kFormat = encoding_of(kElement);
    constexpr int kDropped = 23 - kFormat.fraction_bits;
    const uint32_t bits = magnitude_bits(value);
    const uint32_t rebiased = bits - ((127 - kFormat.bias) << 23);
    uint32_t size = (rebiased + (1 << (kDropped - 1)) - 1 + (rebiased >> kDropped & 1)) >> kDropped;
    if constexpr (kElement != Element::Bf16) {
      // Around this number floats are as far apart as the format's subnormals.
      constexpr float kCarrier = two_to(1 - kFormat.bias + kDropped);
      if (as<float>(bits) < two_to(1 - kFormat.bias))
        size = as<uint32_t>(as<float>(bits) + kCarrier) - as<uint32_t>(kCarrier);
    }
    if (is_nan(value)) return kFormat.nan;
    if (kElement == Element::E4m3Fnuz && size == 0) return 0;
    return smaller(size, kFormat.overflow) | (bits != as<uint32_t>(value) ? kFormat.sign : 0);
  }
}

// `dtype` is bf16 or fp16.
ANYWHERE constexpr float widen(Element dtype, uint32_t code) {
  return dtype == Element::Bf16 ? decode<Element::Bf16>(code) : decode<Element::Fp16>(code);
}

ANYWHERE constexpr uint32_t narrow(Element dtype, float value) {
  return dtype == Element::Bf16 ? encode<Element::Bf16>(value) : encode<Element::Fp16>(value);
}

// `dtype` may also be f32.
ANYWHERE constexpr float round_to(Element dtype, float value) {
  return dtype == Element::F32 ? value : widen(dtype, narrow(dtype, value));
}

inline constexpr uint32_t kE8m0One = 127;

ANYWHERE constexpr float decode_e8m0(uint32_t code) {
  return code == 0 ? 0x1p-127F : as<float>(code == 255 ? kNanBits : code << 23);
}

// Registers, or as many bytes as one instruction moves. Element 0 is in the lowest bits.
template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t word[kCount];

  template <int kBits>
  ANYWHERE constexpr uint32_t field(int index) const {
    return word[index * kBits / 32] >> (index * kBits % 32) & ((1U << kBits) - 1);
  }

  // The field must still be 0.
  template <int kBits>
  ANYWHERE constexpr void set_field(int index, uint32_t code) {
    word[index * kBits / 32] |= code << (index * kBits % 32);
  }
};

}  // namespace hip_backend
