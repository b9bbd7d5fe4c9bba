// The short sum of short_sum_kernel.h without AVX-512, whose instructions choose their own rounding.
//
// The sum is kept as M + S here too, and the whole loop rounds down. One multiply-add then adds a product's
// floor. That is its cut toward zero, but for a negative product that loses bits, which comes out one too
// low. Those are counted with byte arithmetic, from the sign and the lowest set bit of each factor.
#pragma once

#include "reference/gemm/simd/aligned_kernels.h"
#include "reference/gemm/simd/byte_codes.h"

#if MOECHECK_SIMD_BYTES == 32

namespace moecheck::MOECHECK_SIMD {

template <int Step, int AlignedBits>
class FlooredSumKernel final : public AligningKernel {
 public:
  explicit FlooredSumKernel(const VectorJob& job)
      : AligningKernel(job), lowest_bits_(byte_table([&](int mantissa) {
          return std::countr_zero(mantissa | 8U) - 3 - kBias + kLowBias;
        })) {}

  // `pairs` gets a byte for each value: its sign, and the biased exponent of its lowest set bit.
  void prepare(Side side, const Chunk& chunk, const Strip& /*previous*/, Strip& strip) const override {
    const U8 least_fields = least_exponent_fields(splat(least_normal(*operand(side).format)));
    for (int word = 0; word < chunk.padded / 4; ++word) {
      const F32* values = &strip.values[int64_t{4} * word];
      const U32 even = as<U32>(values[0]) >> 16 | as<U32>(values[2]);
      const U32 odd = as<U32>(values[1]) >> 16 | as<U32>(values[3]);
      const U8 high = as<U8>(as<U16>(even) >> 8 | (as<U16>(odd) & 0xFF00));
      const U8 low = as<U8>((as<U16>(even) & 0xFF) | as<U16>(odd) << 8);
      const U8 fields = high + high - as<U8>(as<I8>(low) < 0);
      const U8 lowest = (fields + look_up(lowest_bits_, upper_nibbles(low))) | (high & 0x80);
      strip.exponents[word] =
          as<U32>(fields == 0 ? U8{} : max(fields, least_fields) - uint8_t{kBias - kByteBias});
      strip.pairs[word] = as<U32>(fields == 0 ? U8{} + kNoLowBit : lowest);
    }
  }

  // FP8 values are never out of range, and a NaN stays in the sum.
  void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    const unsigned control = _mm_getcsr();
    _mm_setcsr((control & ~_MM_ROUND_MASK) | _MM_ROUND_DOWN);
    size_t row = 0;
    for (; row + 2 <= rows.size(); row += 2) run_steps<2>(a, row, b, chunk.length, &rows[row]);
    if (row < rows.size()) run_steps<1>(a, row, b, chunk.length, &rows[row]);
    _mm_setcsr(control);
  }

 private:
  static_assert((int64_t{Step + 1} << (AlignedBits + 2)) < (1 << (kFractionBits - 1)),
                "M + S must keep its exponent");
  // Turns the bits of 2^E into those of M = 1.5 * 2^(E - AlignedBits + 23).
  static constexpr uint32_t kToOffset =
      ((kFractionBits - AlignedBits) << kFractionBits) + (1 << (kFractionBits - 1));
  // With this bias no FP8 value's lowest bit is negative, and two bytes add without touching the sign.
  static constexpr int kLowBias = 17;
  static constexpr uint8_t kNoLowBit = 63;
  // Above it, a product with a zero would seem to lose bits.
  static constexpr int kHighestAlignment = kNoLowBit - 2 * kLowBias + AlignedBits;

  // Not inlined, so that no arithmetic moves across the change of rounding.
  template <int Rows>
  [[gnu::noinline]] static void run_steps(const Strip& a, size_t row, const Panel& b, int length,
                                          RowSums* __restrict rows) {
    U32 highest{};
    for (int first = 0; first < length; first += Step) {
      F32 sums[Rows][kPanelStrips];
      F32 offsets[Rows][kPanelStrips];
      for (int i = 0; i < Rows; ++i) start_step(a, row + i, b, first, rows[i].chain, offsets[i], highest);
      MOECHECK_UNROLL
      for (int j = 0; j < Rows * kPanelStrips; ++j)
        sums[j / kPanelStrips][j % kPanelStrips] = rows[j / kPanelStrips].chain[j % kPanelStrips];
      MOECHECK_PRAGMA(GCC unroll 8)
      for (int k = 0; k < Step; ++k) {
        MOECHECK_UNROLL
        for (int s = 0; s < kPanelStrips; ++s) {
          const F32 right = Rows > 1 ? in_register(b[s].values[first + k]) : b[s].values[first + k];
          MOECHECK_UNROLL
          for (int i = 0; i < Rows; ++i)
            sums[i][s] = fma(splat(lanes_from(a.values[first + k], row)[i]), right, sums[i][s]);
        }
      }
      MOECHECK_UNROLL
      for (int j = 0; j < Rows * kPanelStrips; ++j) {
        // Rounding down makes x - x negative, so the difference is taken the other way.
        const F32 negated = in_register(offsets[j / kPanelStrips][j % kPanelStrips] -
                                        sums[j / kPanelStrips][j % kPanelStrips]);
        rows[j / kPanelStrips].chain[j % kPanelStrips] = keep_fraction_bits(-negated, AlignedBits);
      }
    }
    if (!any(highest > bits_of_power(kHighestAlignment))) return;
    for (int j = 0; j < Rows * kPanelStrips; ++j) {
      F32& part = rows[j / kPanelStrips].part[j % kPanelStrips];
      part = highest > bits_of_power(kHighestAlignment) ? undecided() : part;
    }
  }

  // Turns each of `chain` into M, plus its own cut, plus what the floors will take too much. Inlined for two
  // rows, it would spill b's bytes.
  [[gnu::noinline]] static void start_step(const Strip& a, size_t row, const Panel& b, int first, F32* chain,
                                           F32 (&offsets)[kPanelStrips], U32& highest) {
    U32 alignment[kPanelStrips];
    find_exponents(a, row, b, first, Step, alignment);
    I8 limits[kPanelStrips];
    MOECHECK_UNROLL
    for (int s = 0; s < kPanelStrips; ++s) {
      const F32 c = chain[s];
      const U32 power = max(alignment[s], as<U32>(magnitude(c))) & kExponentBits;
      highest = max(highest, power);
      offsets[s] = as<F32>(power + kToOffset);
      chain[s] = magnitude(with_sign(offsets[s], as<U32>(c)) + magnitude(c));
      // A product's byte is below this if it is negative and has a bit below the last that is kept.
      constexpr uint32_t kLeast = bits_of_power(AlignedBits - 2 * kLowBias);
      const U32 limit = (max(power, splat(kLeast)) - kLeast) * 2 + kSignBit;
      limits[s] = as<I8>(look_up(as<U8>(limit), as<U8>(U32{3, 7, 11, 15, 3, 7, 11, 15} * kEveryByte)));
    }
    I8 counts[kPanelStrips] = {};
    MOECHECK_UNROLL
    for (int word = 0; word < Step / 4; ++word) {
      const U8 left = as<U8>(splat(*lanes_from(a.pairs[first / 4 + word], row)));
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s)
        counts[s] = in_order(counts[s] - (as<I8>(left + as<U8>(b[s].pairs[first / 4 + word])) < limits[s]));
    }
    MOECHECK_UNROLL
    for (int s = 0; s < kPanelStrips; ++s)
      chain[s] = as<F32>(as<U32>(chain[s]) + add_pairs(dot_byte_pairs(as<U8>(counts[s]), U8{} + 1)));
  }

  alignas(64) U8 lowest_bits_;  // by the leading bits of a mantissa, to be added to the exponent's field
};

}  // namespace moecheck::MOECHECK_SIMD

#endif
