// NVIDIA's truncated sum where it is short enough for fp32, which is so for the FP8 units of Ada and Hopper.
//
// The sum S is kept as M + S, with M so large that the last bit of a float is the unit's last bit. Adding |p|
// with a fused multiply-add that rounds down then adds |p| cut toward zero. A negative product is added to
// -(M + S) instead. So a product costs one multiply-add, and one exclusive or that flips the sum's sign
// whenever the product's sign differs from the last one's.
#pragma once

#include "reference/gemm/simd/floored_sum_kernel.h"

namespace moecheck::MOECHECK_SIMD {

#if MOECHECK_SIMD_BYTES == 64

template <int Step, int AlignedBits>
class ShortSumKernel final : public AligningKernel {
 public:
  using AligningKernel::AligningKernel;

  // Each value's sign becomes a flip: in `flips` for a, and in place of the sign for b.
  void prepare(Side side, const Chunk& chunk, const Strip& /*previous*/, Strip& strip) const override {
    const U8 least_fields = least_exponent_fields(splat(least_normal(*operand(side).format)));
    for (int first = 0; first < chunk.padded; first += Step) {
      U32 last{};
      for (int group = first; group < first + Step; group += 4) {
        strip.exponents[group / 4] = exponent_bytes(&strip.values[group], least_fields);
        MOECHECK_UNROLL
        for (int i = 0; i < 4; ++i) {
          const U32 bits = as<U32>(strip.values[group + i]);
          strip.values[group + i] = as<F32>(bits ^ (last & kSignBit));
          last = bits;
        }
      }
    }
    for (int k = 0; side == Side::A && k < chunk.padded; ++k) {
      strip.flips[k] = as<U32>(strip.values[k]) & kSignBit;
      strip.values[k] = magnitude(strip.values[k]);
    }
  }

  // FP8 values are never out of range, and a NaN stays in the sum.
  void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    size_t row = 0;
    for (; row + kTileRows <= rows.size(); row += kTileRows) {
      for (int first = 0; first < chunk.length; first += Step)
        run_step<kTileRows>(a, row, b, first, &rows[row]);
    }
    for (; row < rows.size(); ++row) {
      for (int first = 0; first < chunk.length; first += Step) run_step<1>(a, row, b, first, &rows[row]);
    }
  }

 private:
  static_assert((int64_t{Step + 1} << (AlignedBits + 2)) < (1 << (kFractionBits - 1)),
                "M + S must keep its exponent");
  static constexpr int kTileRows = 4;
  static constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  // Turns the bits of 2^E into those of M = 1.5 * 2^(E - AlignedBits + 23).
  static constexpr uint32_t kToOffset =
      ((kFractionBits - AlignedBits) << kFractionBits) + (1 << (kFractionBits - 1));

  template <int Rows>
  static void run_step(const Strip& a, size_t row, const Panel& b, int first, RowSums* __restrict rows) {
    F32 sums[Rows][kPanelStrips];
    // `chain` holds M meanwhile, as the registers are full.
    MOECHECK_UNROLL
    for (int i = 0; i < Rows; ++i) {
      U32 alignment[kPanelStrips];
      find_exponents(a, row + i, b, first, Step, alignment);
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) {
        const F32 c = rows[i].chain[s];
        const F32 offset = as<F32>((max(alignment[s], as<U32>(magnitude(c))) & kExponentBits) + kToOffset);
        sums[i][s] = magnitude(_mm512_add_round_ps(with_sign(offset, as<U32>(c)), magnitude(c), kDown));
        rows[i].chain[s] = offset;
      }
    }
    for (int k = first; k < first + Step; ++k) {
      F32 left[Rows];
      U32 left_flips[Rows];
      MOECHECK_UNROLL
      for (int i = 0; i < Rows; ++i) {
        left[i] = splat(lanes_from(a.values[k], row)[i]);
        left_flips[i] = in_register(splat(lanes_from(a.flips[k], row)[i]));
      }
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) {
        const F32 right = in_register(b[s].values[k]);
        const U32 right_flips = in_register(as<U32>(right) & kSignBit);
        MOECHECK_UNROLL
        for (int i = 0; i < Rows; ++i) {
          constexpr int kExclusiveOr = 0x96;
          const Raw flipped = _mm512_ternarylogic_epi32(as<Raw>(sums[i][s]), as<Raw>(right_flips),
                                                        as<Raw>(left_flips[i]), kExclusiveOr);
          sums[i][s] = _mm512_fmadd_round_ps(left[i], magnitude(right), as<F32>(flipped), kDown);
        }
      }
    }
    MOECHECK_UNROLL
    for (int i = 0; i < Rows; ++i) {
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) {
        rows[i].chain[s] = keep_fraction_bits(magnitude(sums[i][s]) - rows[i].chain[s], AlignedBits);
      }
    }
  }
};

#elif MOECHECK_SIMD_BYTES == 32

template <int Step, int AlignedBits>
using ShortSumKernel = FlooredSumKernel<Step, AlignedBits>;

#else

template <int Step, int AlignedBits>
using ShortSumKernel = TruncatingKernel<Step, AlignedBits>;

#endif

}  // namespace moecheck::MOECHECK_SIMD
