#include "reference/formats/codec.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <vector>

#include "reference/formats/vectorized.h"

namespace moecheck {
namespace {

constexpr int64_t kChunk = 1024;  // codes held between two passes; even, so that bytes are not split

// What the loops need to know of a format, taken from the scalar codec.
struct Codec {
  const Format* format = nullptr;
  int32_t sign = 0;
  int32_t largest = 0;
  int32_t nan = 0;
  int32_t past_largest = 0;   // the code of +infinity without saturation
  int32_t negative_past = 0;  // and of -infinity
  int32_t negative_zero = 0;
  float lowest = 0;
  float highest = 0;
  std::array<float, 256> values{};
};

Codec make_codec(const Format& format) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Codec codec{&format, static_cast<int32_t>(uint32_t{1} << (format.bits - 1))};
  codec.largest = static_cast<int32_t>(encode(format, kInfinity, Overflow::Saturate));
  codec.nan = static_cast<int32_t>(encode(format, std::numeric_limits<double>::quiet_NaN()));
  codec.past_largest = static_cast<int32_t>(encode(format, kInfinity));
  codec.negative_past = static_cast<int32_t>(encode(format, -kInfinity));
  codec.negative_zero = static_cast<int32_t>(encode(format, -0.0));
  codec.lowest = decode(format, encode(format, -kInfinity, Overflow::Saturate));
  codec.highest = max_value(format);
  if (format.bits <= 8) {
    for (uint32_t byte = 0; byte < 256; ++byte) codec.values[byte] = decode(format, byte % (2 * codec.sign));
  }
  return codec;
}

const Codec& codec_of(const Format& format) {
  static const std::vector<Codec> codecs = [] {
    std::vector<Codec> all;
    for (const Format* known : all_formats()) all.push_back(make_codec(*known));
    return all;
  }();
  for (const Codec& codec : codecs) {
    if (codec.format == &format) return codec;
  }
  throw std::logic_error("a Format must be one of the constants in format.h");
}

MOECHECK_VECTORIZED
void encode_floats(const Codec& codec, bool saturate, const float* values, int64_t count, uint16_t* codes) {
  const int dropped = 23 - codec.format->mantissa_bits;
  const int32_t rebias = (127 - codec.format->bias) << 23;
  const int32_t below_half = (1 << (dropped - 1)) - 1;
  // Adding this leaves a subnormal's code, rounded by the hardware, in the low bits of the sum.
  const int32_t aligner = rebias + ((1 + dropped) << 23);
  const int32_t sign = codec.sign;
  const int32_t largest = codec.largest;
  const int32_t nan = codec.nan;
  const int32_t negative_zero = codec.negative_zero;
  const int32_t above = saturate ? largest : codec.past_largest;
  const int32_t below = saturate ? largest | sign : codec.negative_past;
#pragma omp simd simdlen(32)
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = float_bits(values[i]);
    const int32_t magnitude = bits & kF32MagnitudeMask;
    const int32_t number = magnitude > kF32InfinityBits ? kF32InfinityBits : magnitude;
    const int32_t normal = (number - rebias + below_half + ((number >> dropped) & 1)) >> dropped;
    const int32_t subnormal = float_bits(bits_float(magnitude) + bits_float(aligner)) - aligner;
    const int32_t rounded = blend(magnitude < rebias + kF32SmallestNormalBits, subnormal, normal);
    const int32_t negative = bits >> 31;
    int32_t code = rounded | (negative & blend(rounded == 0, negative_zero, sign));
    code = blend(rounded > largest, (negative & below) | (~negative & above), code);
    codes[i] = static_cast<uint16_t>(blend(magnitude > kF32InfinityBits, nan, code));
  }
}

MOECHECK_VECTORIZED
void encode_integers(const Codec& codec, Rounding rounding, const float* values, int64_t count,
                     uint16_t* codes) {
  // A magnitude goes up when the bits of its fraction, plus 1 for an odd whole part on ties to even, pass
  // this.
  constexpr int32_t kHalf = float_bits(0.5F);
  constexpr std::array<int32_t, 4> kThresholds{kHalf, kHalf - 1, kF32InfinityBits, 0};
  const int32_t threshold = kThresholds[static_cast<size_t>(rounding)];
  const int32_t odd_mask = rounding == Rounding::NearestEven ? 1 : 0;
  const int32_t most_negative = float_bits(codec.lowest) & kF32MagnitudeMask;
  const int32_t most_positive = float_bits(codec.highest);
  const int32_t code_mask = 2 * codec.sign - 1;
#pragma omp simd simdlen(32)
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = float_bits(values[i]);
    const int32_t magnitude = bits & kF32MagnitudeMask;
    const int32_t negative = bits >> 31;
    const int32_t most = (negative & most_negative) | (~negative & most_positive);
    const float clamped = bits_float(blend(magnitude > most, most, magnitude));
    const auto whole = static_cast<int32_t>(clamped);
    const int32_t fraction = float_bits(clamped - static_cast<float>(whole));
    const int32_t rounded = whole + static_cast<int32_t>(fraction + (whole & odd_mask) > threshold);
    const int32_t code = ((rounded ^ negative) - negative) & code_mask;
    codes[i] = static_cast<uint16_t>(blend(magnitude > kF32InfinityBits, 0, code));
  }
}

MOECHECK_VECTORIZED
void encode_powers_of_two(bool saturate, const float* values, int64_t count, uint16_t* codes) {
  constexpr int32_t kHalfStep = kF32SmallestNormalBits / 2;  // also the bits of 2^-127
  const int32_t largest = saturate ? 254 : 255;
#pragma omp simd simdlen(32)
  for (int64_t i = 0; i < count; ++i) {
    const int32_t magnitude = float_bits(values[i]) & kF32MagnitudeMask;
    const int32_t nearest = (magnitude >> 23) + ((magnitude >> 22) & 1);
    const int32_t code = blend(magnitude <= kHalfStep, 0, blend(nearest > largest, largest, nearest));
    codes[i] = static_cast<uint16_t>(blend(magnitude > kF32InfinityBits, 255, code));
  }
}

void encode_chunk(const Codec& codec, std::span<const float> values, uint16_t* codes, Overflow overflow,
                  Rounding rounding) {
  const Format& format = *codec.format;
  const bool saturate = overflow == Overflow::Saturate;
  if (format.kind == FormatKind::Integer || format.kind == FormatKind::Unsigned) {
    encode_integers(codec, rounding, values.data(), std::ssize(values), codes);
  } else if (rounding != Rounding::NearestEven) {
    for (const float value : values)
      *codes++ = static_cast<uint16_t>(encode(format, value, overflow, rounding));
  } else if (format.kind == FormatKind::Float) {
    encode_floats(codec, saturate, values.data(), std::ssize(values), codes);
  } else {
    encode_powers_of_two(saturate, values.data(), std::ssize(values), codes);
  }
}

MOECHECK_VECTORIZED
void narrow_to_bytes(const uint16_t* codes, int64_t count, bool packed, uint8_t* bytes) {
  if (!packed) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) bytes[i] = static_cast<uint8_t>(codes[i]);
    return;
  }
  const int64_t pairs = count / 2;
#pragma omp simd
  for (int64_t i = 0; i < pairs; ++i) bytes[i] = static_cast<uint8_t>(codes[2 * i] | codes[2 * i + 1] << 4);
  if (count % 2 != 0) bytes[pairs] = static_cast<uint8_t>(codes[count - 1]);
}

MOECHECK_VECTORIZED
void decode_bf16(const uint16_t* codes, int64_t count, float* values) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = codes[i] << 16;
    values[i] = bits_float(blend((bits & kF32MagnitudeMask) > kF32InfinityBits, kF32NanBits, bits));
  }
}

MOECHECK_VECTORIZED
void decode_fp16(const uint16_t* codes, int64_t count, float* values) {
  constexpr int32_t kInfinityCode = 0x7C00;
  constexpr int32_t kSmallestNormalCode = 0x0400;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const int32_t magnitude = codes[i] & 0x7FFF;
    const int32_t normal = (magnitude << 13) + ((127 - kFp16.bias) << 23);
    const int32_t subnormal = float_bits(static_cast<float>(magnitude) * 0x1p-24F);
    int32_t bits = blend(magnitude < kSmallestNormalCode, subnormal, normal);
    bits = blend(magnitude == kInfinityCode, kF32InfinityBits, bits) | (codes[i] >> 15) << 31;
    values[i] = bits_float(blend(magnitude > kInfinityCode, kF32NanBits, bits));
  }
}

MOECHECK_VECTORIZED
void round_to_bf16(float* values, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = float_bits(values[i]);
    const auto rounded = static_cast<int32_t>((bits + 0x7FFFU + ((bits >> 16) & 1)) & 0xFFFF0000U);
    values[i] = bits_float(blend((bits & kF32MagnitudeMask) > kF32InfinityBits, kF32NanBits, rounded));
  }
}

}  // namespace

void encode_run(const Format& format, std::span<const float> values, std::byte* codes, Overflow overflow,
                Rounding rounding) {
  if (&format == &kF32) {
    const float most = overflow == Overflow::Saturate ? std::numeric_limits<float>::max()
                                                      : std::numeric_limits<float>::infinity();
    std::ranges::transform(values, reinterpret_cast<float*>(codes),
                           [most](float value) { return std::clamp(value, -most, most); });
    return;
  }
  const Codec& codec = codec_of(format);
  if (format.bits == 16)
    return encode_chunk(codec, values, reinterpret_cast<uint16_t*>(codes), overflow, rounding);
  std::array<uint16_t, kChunk> wide;
  for (int64_t begin = 0; begin < std::ssize(values); begin += kChunk) {
    const int64_t count = std::min(kChunk, std::ssize(values) - begin);
    encode_chunk(codec, values.subspan(begin, count), wide.data(), overflow, rounding);
    narrow_to_bytes(wide.data(), count, format.packed(),
                    reinterpret_cast<uint8_t*>(codes) + stored_bytes(format, begin));
  }
}

void decode_run(const Format& format, const std::byte* codes, std::span<float> values) {
  const int64_t count = std::ssize(values);
  if (count == 0) return;
  if (&format == &kF32) {
    std::memcpy(values.data(), codes, values.size_bytes());
    return;
  }
  if (&format == &kBf16) return decode_bf16(reinterpret_cast<const uint16_t*>(codes), count, values.data());
  if (&format == &kFp16) return decode_fp16(reinterpret_cast<const uint16_t*>(codes), count, values.data());
  const std::array<float, 256>& table = codec_of(format).values;
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes);
  if (!format.packed()) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) values[i] = table[bytes[i]];
    return;
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < count / 2; ++i) {
    const uint8_t byte = bytes[i];
    values[2 * i] = table[byte];
    values[2 * i + 1] = table[byte >> 4];
  }
  if (count % 2 != 0) values[count - 1] = table[bytes[count / 2]];
}

void round_all(const Format& format, std::span<float> values) {
  if (&format == &kF32) return;
  if (&format == &kBf16) return round_to_bf16(values.data(), std::ssize(values));
  std::array<uint16_t, kChunk> storage;
  auto* codes = reinterpret_cast<std::byte*>(storage.data());
  for (int64_t begin = 0; begin < std::ssize(values); begin += kChunk) {
    const std::span<float> chunk = values.subspan(begin, std::min(kChunk, std::ssize(values) - begin));
    encode_run(format, chunk, codes);
    decode_run(format, codes, chunk);
  }
}

}  // namespace moecheck
