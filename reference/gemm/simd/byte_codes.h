// Decoding by tables of 16 bytes, which takes a whole vector of 8-bit codes at a time.
#pragma once

#include "reference/gemm/simd/vectors.h"

#ifdef MOECHECK_X86

namespace moecheck::MOECHECK_SIMD {

// The same 16 bytes in each four lanes.
template <typename Function>
inline U8 byte_table(Function entry) {
  U8 table;
  for (size_t i = 0; i < sizeof table; ++i) table[i] = static_cast<uint8_t>(entry(static_cast<int>(i % 16)));
  return table;
}

// Within each four lanes. An index with its top bit set gives 0.
inline U8 look_up(U8 table, U8 indices) {
  return as<U8>(MOECHECK_X86(shuffle_epi8)(as<Raw>(table), as<Raw>(indices)));
}

inline U8 upper_nibbles(U8 bytes) { return as<U8>(as<U32>(bytes) >> 4) & 15; }

// Unsigned bytes times signed ones, added in pairs to int16.
inline I16 dot_byte_pairs(U8 x, U8 y) { return as<I16>(MOECHECK_X86(maddubs_epi16)(as<Raw>(x), as<Raw>(y))); }
inline U32 add_pairs(I16 x) { return dot_pairs(as<U32>(x), splat(0x00010001U)); }

// From e4m3 codes to the leading 16 bits of a wider format. The caller forms those bits as if every code were
// a normal number, and this mends the subnormals and the NaN.
class E4m3Mender {
 public:
  // Both give the leading bits for a positive code.
  template <typename AsNormal, typename Right>
  E4m3Mender(AsNormal as_normal, Right right) {
    const auto difference = [&](int index) {
      const int code = (index - 1) & 0x7F;
      return as_normal(code) ^ right(code);
    };
    high_ = byte_table([&](int index) { return difference(index) >> 8; });
    low_ = byte_table(difference);
  }

  // Within each four lanes, leads[0] gets the first eight codes.
  [[gnu::always_inline]] void operator()(U8 codes, U8 high, U8 low, U32 (&leads)[2]) const {
    const U8 indices = as<U8>(MOECHECK_X86(adds_epu8)(as<Raw>((codes + 1) & 0x7F), as<Raw>(U8{} + 0x70)));
    high ^= look_up(high_, indices);
    low ^= look_up(low_, indices);
    leads[0] = as<U32>(MOECHECK_X86(unpacklo_epi8)(as<Raw>(low), as<Raw>(high)));
    leads[1] = as<U32>(MOECHECK_X86(unpackhi_epi8)(as<Raw>(low), as<Raw>(high)));
  }

 private:
  alignas(64) U8 high_;
  U8 low_;
};

// A decoder of whole words, by way of bf16.
class E4m3Words {
 public:
  E4m3Words()
      : halves_first_(byte_table([&](int i) { return i % 8 / 2 * 4 + i / 8 * 2 + i % 2; })),
        high_(byte_table([&](int nibble) { return (nibble & 8) << 4 | as_normal((nibble & 7) << 4) >> 8; })),
        mender_(as_normal, [&](int code) {
          return static_cast<int>(std::bit_cast<uint32_t>(decode(kE4m3, code)) >> 16);
        }) {}

  [[gnu::always_inline]] void operator()(U32 words, F32 (&values)[4]) const {
    const U8 codes = look_up(as<U8>(words), halves_first_);
    U32 pairs[2];
    mender_(codes, look_up(high_, upper_nibbles(codes)), as<U8>(as<U32>(codes) << 4) & 0xF0, pairs);
    MOECHECK_UNROLL
    for (int j = 0; j < 4; ++j)
      values[j] = as<F32>(j % 2 == 0 ? pairs[j / 2] << 16 : pairs[j / 2] & 0xFFFF0000);
  }

 private:
  static int as_normal(int code) { return (code << 4) + ((kBias - kE4m3.bias) << 7); }

  U8 halves_first_;  // puts the first half of each word before the second halves
  U8 high_;
  E4m3Mender mender_;
};

}  // namespace moecheck::MOECHECK_SIMD

#endif
