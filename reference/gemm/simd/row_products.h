// The ways in which few_rows.h multiplies one load of b's codes by the matching values of a's rows.
//
// Each has `Left`, those values in the order that suits it, and add(). The lanes of `parts` follow the words
// of the load, unless kKeepsLanes is false. Where kMeasured is false, the largest code bounds the norm.
#pragma once

#include "reference/gemm/simd/decode.h"

namespace moecheck::MOECHECK_SIMD {

// Any format. A load's j-th vector is the j-th code of each word.
template <int Bits, typename Codes>
class FloatProducts {
 public:
  static constexpr int kCodesInWord = 32 / Bits;
  static constexpr bool kKeepsLanes = true;
  static constexpr bool kMeasured = Bits > 4;

  struct alignas(64) Left {
    F64 values[kCodesInWord][2];
  };

  explicit FloatProducts(const Codes& codes) : codes_(codes) {}

  static void put(size_t column, float value, float scale, Left& left) {
    const size_t lane = column / kCodesInWord;
    left.values[column % kCodesInWord][lane / (kLanes / 2)][lane % (kLanes / 2)] = double{value} * scale;
  }

  template <int Rows>
  [[gnu::always_inline]] void add(U32 words, const Left* const (&left)[Rows], F64 (&parts)[Rows][2],
                                  F32& energy) const {
    F32 values[kCodesInWord];
    decode_words<Bits>(codes_, words, values);
    MOECHECK_UNROLL
    for (int j = 0; j < kCodesInWord; ++j) {
      if constexpr (kMeasured) energy = multiply_add(values[j], values[j], energy);
      const F64 wide[2] = {widen(half_of(values[j], 0)), widen(half_of(values[j], 1))};
      MOECHECK_UNROLL
      for (int i = 0; i < 2 * Rows; ++i)
        parts[i / 2][i % 2] = multiply_add(left[i / 2]->values[j][i % 2], wide[i % 2], parts[i / 2][i % 2]);
    }
  }

 private:
  Codes codes_;
};

#ifdef MOECHECK_X86

// An e4m3 code fits the leading 16 bits of a double, so it needs no conversion.
class E4m3Products {
 public:
  static constexpr int kCodesInWord = 4;
  static constexpr bool kKeepsLanes = false;
  static constexpr bool kMeasured = false;

  struct alignas(64) Left {
    F64 values[4][2];
  };

  E4m3Products()
      : mender_([&](int code) { return kHighByte << 8 | code << 1; },
                [&](int code) {
                  return static_cast<int>(std::bit_cast<uint64_t>(decode(kE4m3, code) * kGain) >> 48);
                }) {}

  static void put(size_t column, float value, float scale, Left& left) {
    left.values[column % 4][column / 8 % 2][column / 16 * 2 + column / 4 % 2] = double{value} * scale / kGain;
  }

  template <int Rows>
  [[gnu::always_inline]] void add(U32 words, const Left* const (&left)[Rows], F64 (&parts)[Rows][2],
                                  F32& /*energy*/) const {
    const U8 codes = as<U8>(words);
    U32 leads[2];
    mender_(codes, (codes & 0x80) | kHighByte, codes + codes, leads);
    MOECHECK_UNROLL
    for (int j = 0; j < 8; ++j) {
      const F64 right = as<F64>((as<U64>(leads[j % 2]) << (48 - j / 2 * 16)) & (uint64_t{0xFFFF} << 48));
      MOECHECK_UNROLL
      for (int i = 0; i < Rows; ++i)
        parts[i][j % 2] = multiply_add(left[i]->values[j / 2][j % 2], right, parts[i][j % 2]);
    }
  }

 private:
  // Under this byte, a code's exponent and mantissa give its value times kGain.
  static constexpr uint8_t kHighByte = 0x40;
  static constexpr double kGain = 0x1p8;

  E4m3Mender mender_;
};

// e2m1 on both sides, as bytes. Each scale of a must cover whole words.
class E2m1Products {
 public:
  static constexpr int kCodesInWord = 8;
  static constexpr bool kKeepsLanes = true;
  static constexpr bool kMeasured = false;

  struct alignas(64) Left {
    U8 doubled[2];  // the even columns, and the odd ones
    U32 excess;     // what kOffset adds to each word's sum
    F64 scales[2];
  };

  E2m1Products()
      : doubled_(byte_table([&](int code) { return static_cast<int>(2 * decode(kE2m1, code)) + kOffset; })) {}

  static void put(size_t column, float value, float scale, Left& left) {
    const size_t lane = column / kCodesInWord;
    const auto doubled = static_cast<int>(2 * value);
    left.doubled[column % 2][column / 2] = static_cast<uint8_t>(doubled);
    left.excess[lane] += doubled * kOffset;
    left.scales[lane / (kLanes / 2)][lane % (kLanes / 2)] = double{scale} / 4;
  }

  template <int Rows>
  [[gnu::always_inline]] void add(U32 words, const Left* const (&left)[Rows], F64 (&parts)[Rows][2],
                                  F32& /*energy*/) const {
    const U8 even = look_up(doubled_, as<U8>(words) & 15);
    const U8 odd = look_up(doubled_, upper_nibbles(as<U8>(words)));
    MOECHECK_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const U32 dots =
          add_pairs(dot_byte_pairs(even, left[i]->doubled[0]) + dot_byte_pairs(odd, left[i]->doubled[1])) -
          left[i]->excess;
      MOECHECK_UNROLL
      for (int half = 0; half < 2; ++half)
        parts[i][half] = multiply_add(widen(dots, half), left[i]->scales[half], parts[i][half]);
    }
  }

 private:
  static constexpr int kOffset = 12;  // makes b's bytes unsigned

  alignas(64) U8 doubled_;
};

#endif

}  // namespace moecheck::MOECHECK_SIMD
