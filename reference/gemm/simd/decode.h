// From row-major codes to floats with one row in each lane. Codes are transposed while still packed.
#pragma once

#include "reference/gemm/simd/byte_codes.h"

namespace moecheck::MOECHECK_SIMD {

inline constexpr int kLoadBytes = 16;  // of each row at a time

struct LaneRows {
  std::array<const std::byte*, kLanes> starts;  // ascending
  const std::byte* end;                         // of what may be read
};

// Where each of a chunk's columns goes.
using ColumnOrder = std::array<uint8_t, kChunkLength>;

// kLoadBytes of the rows `first`, `first` + 4, and so on.
inline U32 load_every_fourth(const LaneRows& rows, int first, int64_t offset) {
#ifdef MOECHECK_X86
  const auto load = [&](int i) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(rows.starts[first + 4 * i] + offset));
  };
#endif
#if MOECHECK_SIMD_BYTES == 64
  __m512i words = _mm512_broadcast_i32x4(load(0));
  words = _mm512_mask_broadcast_i32x4(words, 0x00F0, load(1));
  words = _mm512_mask_broadcast_i32x4(words, 0x0F00, load(2));
  return as<U32>(_mm512_mask_broadcast_i32x4(words, 0xF000, load(3)));
#elif MOECHECK_SIMD_BYTES == 32
  return as<U32>(_mm256_set_m128i(load(1), load(0)));
#else
  return load<U32>(rows.starts[first] + offset);
#endif
}

// Within each four lanes.
#ifdef MOECHECK_X86
inline U32 zip_low(U32 x, U32 y) { return as<U32>(MOECHECK_X86(unpacklo_epi32)(as<Raw>(x), as<Raw>(y))); }
inline U32 zip_high(U32 x, U32 y) { return as<U32>(MOECHECK_X86(unpackhi_epi32)(as<Raw>(x), as<Raw>(y))); }
#else
inline U32 zip_low(U32 x, U32 y) { return U32{x[0], y[0], x[1], y[1]}; }
inline U32 zip_high(U32 x, U32 y) { return U32{x[2], y[2], x[3], y[3]}; }
#endif

// From what load_every_fourth() gave for each `first`, to the j-th 32-bit word of row i in lane i of
// words[j].
inline void transpose(U32 (&words)[4]) {
  const U32 even_low = zip_low(words[0], words[2]);
  const U32 odd_low = zip_low(words[1], words[3]);
  const U32 even_high = zip_high(words[0], words[2]);
  const U32 odd_high = zip_high(words[1], words[3]);
  words[0] = zip_low(even_low, odd_low);
  words[1] = zip_high(even_low, odd_low);
  words[2] = zip_low(even_high, odd_high);
  words[3] = zip_high(even_high, odd_high);
}

// Each decoder takes a code in the top bits of a lane, above bits that mean nothing.

template <int Bits>
struct LeadingBitsOfF32 {
  F32 operator()(U32 top) const { return as<F32>(top & (~0U << (32 - Bits))); }
};

template <int Bits>
struct IntegerCodes {
  bool is_signed;
  F32 operator()(U32 top) const {
    return to_float(is_signed ? as<U32>(as<I32>(top) >> (32 - Bits)) : top >> (32 - Bits));
  }
};

struct E8m0Codes {
  F32 operator()(U32 top) const {
    const U32 field = (top >> 1) & kExponentBits;
    return field == kExponentBits ? undecided() : as<F32>(max(field, splat(1U << (kFractionBits - 1))));
  }
};

// Any float format with a narrower range than fp32. Infinities are left undecided, like NaNs.
struct SmallFloatCodes {
  uint32_t magnitude_bits;
  uint32_t shift;
  uint32_t rebias;
  float least;
  uint32_t special_bits = 0;
  uint32_t special_code = 1;

  explicit SmallFloatCodes(const Format& format)
      : magnitude_bits((~0U << (32 - format.bits)) & ~kSignBit),
        shift(8 - (format.bits - 1 - format.mantissa_bits)),
        rebias((kBias - format.bias) << kFractionBits),
        least(least_normal(format)) {
    if (format.specials == Specials::Ieee)
      special_bits = special_code = (kExponentBits << shift) & kExponentBits;
    if (format.specials == Specials::TopCodeIsNan) special_bits = special_code = magnitude_bits;
    if (format.specials == Specials::NegativeZeroIsNan) {
      special_bits = magnitude_bits | kSignBit;
      special_code = kSignBit;
    }
  }

  F32 operator()(U32 top) const {
    // Of the two readings the smaller is the right one, and neither is subnormal in fp32, which would be
    // slow.
    const U32 normal = ((top & magnitude_bits) >> splat(shift)) + rebias;
    const F32 subnormal = multiply_add(as<F32>(normal), splat(2.0F), splat(-least));
    const F32 value = with_sign(as<F32>(min(normal, as<U32>(subnormal))), top);
    return (top & special_bits) == special_code ? undecided() : value;
  }
};

struct NibbleCodes {
  std::array<float, 16> table;

  F32 operator()(U32 top) const {
#if MOECHECK_SIMD_BYTES == 64
    return _mm512_permutexvar_ps(as<Raw>(top >> 28), _mm512_loadu_ps(table.data()));
#elif MOECHECK_SIMD_BYTES == 32
    const Raw index = as<Raw>(top >> 28);
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(&table[0]), index),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(&table[8]), index), as<F32>(top));
#else
    return for_each_lane<F32>([&](size_t i) { return table[top[i] >> 28]; });
#endif
  }
};

// The codes of each word, in their order. A few decoders take the whole word themselves.
template <int Bits, typename Codes>
[[gnu::always_inline]] inline void decode_words(const Codes& codes, U32 words, F32 (&values)[32 / Bits]) {
  if constexpr (requires { codes(words, values); }) {
    codes(words, values);
  } else {
    MOECHECK_UNROLL
    for (int j = 0; j < 32 / Bits; ++j) values[j] = codes(words << (32 - Bits - j * Bits));
  }
}

class Decoder {
 public:
  virtual ~Decoder() = default;
  // Writes the columns [begin, begin + count), at most kChunkLength, and perhaps a few more.
  virtual void decode(const LaneRows& rows, int64_t begin, int count, const ColumnOrder& order,
                      F32* out) const = 0;
};

template <int Bits, typename Codes>
class DecoderOf final : public Decoder {
 public:
  explicit DecoderOf(const Codes& codes) : codes_(codes) {}

  void decode(const LaneRows& rows, int64_t begin, int count, const ColumnOrder& order,
              F32* out) const override {
    const int64_t offset = begin * Bits / 8;
    const int bytes = (count * Bits + 7) / 8;
    const int loads = (bytes + kLoadBytes - 1) / kLoadBytes;
    if (offset + int64_t{loads} * kLoadBytes <= rows.end - rows.starts.back()) {
      return decode_loads(rows, offset, loads, order.data(), out);
    }
    std::array<std::byte, size_t{kLanes} * kMostLoads * kLoadBytes> copy{};
    LaneRows copied{{}, copy.data() + copy.size()};
    for (size_t lane = 0; lane < kLanes; ++lane) {
      std::byte* start = copy.data() + lane * (copy.size() / kLanes);
      std::memcpy(start, rows.starts[lane] + offset, bytes);
      copied.starts[lane] = start;
    }
    decode_loads(copied, 0, loads, order.data(), out);
  }

 private:
  static constexpr int kMostLoads = kChunkLength * Bits / 8 / kLoadBytes;

  [[gnu::noinline]] void decode_loads(const LaneRows& rows, int64_t offset, int loads, const uint8_t* order,
                                      F32* __restrict out) const {
    // A few rows at a time: rows are often a multiple of 4 KiB apart, and would evict each other from the
    // cache.
    U32 loaded[kMostLoads][4];
    for (int first = 0; first < 4; ++first) {
      for (int64_t i = 0; i < loads; ++i)
        loaded[i][first] = load_every_fourth(rows, first, offset + i * kLoadBytes);
    }
    const Codes codes = codes_;
    for (int64_t i = 0; i < loads; ++i) {
      U32 words[4] = {loaded[i][0], loaded[i][1], loaded[i][2], loaded[i][3]};
      transpose(words);
      MOECHECK_UNROLL
      for (const U32& word : words) {
        F32 values[32 / Bits];
        decode_words<Bits>(codes, word, values);
        MOECHECK_UNROLL
        for (const F32& value : values) out[*order++] = value;
      }
    }
  }

  Codes codes_;
};

// Calls use<Bits>(codes) with the decoder of this element format.
template <typename Use>
inline auto with_codes(const Format& format, Use use) {
  if (&format == &kF32) return use.template operator()<32>(LeadingBitsOfF32<32>{});
  if (&format == &kBf16) return use.template operator()<16>(LeadingBitsOfF32<16>{});
  if (&format == &kInt8) return use.template operator()<8>(IntegerCodes<8>{true});
  if (format.bits == 16) return use.template operator()<16>(SmallFloatCodes(format));
#ifdef MOECHECK_X86
  static const E4m3Words e4m3;
  if (&format == &kE4m3) return use.template operator()<8>(e4m3);
#endif
  if (format.bits == 8) return use.template operator()<8>(SmallFloatCodes(format));
  NibbleCodes nibbles{};
  for (uint32_t code = 0; code < nibbles.table.size(); ++code) nibbles.table[code] = decode(format, code);
  return use.template operator()<4>(nibbles);
}

template <int Bits, typename Codes>
inline std::unique_ptr<Decoder> decoder_of(const Codes& codes) {
  return std::make_unique<DecoderOf<Bits, Codes>>(codes);
}

inline std::unique_ptr<Decoder> make_decoder(const Format& format) {
  if (&format == &kE8m0) return decoder_of<8>(E8m0Codes{});
  return with_codes(format,
                    []<int Bits, typename Codes>(const Codes& codes) { return decoder_of<Bits>(codes); });
}

}  // namespace moecheck::MOECHECK_SIMD
