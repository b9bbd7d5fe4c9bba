// The truncated sum with its step, its bits and its roundings as run-time values. It serves
// the declared units that no TruncatingKernel was compiled for.
#pragma once

#include "reference/gemm/simd/aligned_kernels.h"

namespace moecheck::MOECHECK_SIMD {

class DeclaredKernel final : public AligningKernel {
 public:
  using AligningKernel::AligningKernel;

  void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    for (size_t row = 0; row < rows.size(); ++row) {
      U32 lowest = ~U32{};
      for (int first = 0; first < chunk.length; first += step_)
        run_step(a, row, b, first, rows[row].chain, lowest);
      // A negative product that underflows in fp32 would not be rounded down, so tiny values are out of
      // range.
      if (term_rounding_ == UnitRounding::Down) lowest = U32{};
      for (int s = 0; s < kPanelStrips; ++s) {
        rows[row].part[s] = out_of_range(a, row, b[s], lowest) != 0 ? undecided() : rows[row].part[s];
      }
    }
  }

 private:
  static constexpr int kHighestAlignment = 100;

  void run_step(const Strip& a, size_t row, const Panel& b, int first, F32* chain, U32& lowest) const {
    U32 alignment[kPanelStrips];
    const uint32_t wanted = step_ >= 4 ? ~0U : ((1U << (8 * step_)) - 1) << (8 * (first % 4));
    find_exponents(a, row, b, first, std::max(step_, 4), alignment, wanted);
    F32 factors[kPanelStrips];
    F32 quanta[kPanelStrips];
    F64 totals[kPanelStrips][2];
    MOECHECK_UNROLL
    for (int s = 0; s < kPanelStrips; ++s) {
      alignment[s] = max(alignment[s], as<U32>(magnitude(chain[s]))) & kExponentBits;
      lowest = min(lowest, alignment[s]);
      factors[s] = factor(alignment[s], bits_);
      // Terms that are rounded down can make a sum grow without bound. The scalar twin takes over from here.
      quanta[s] =
          alignment[s] < bits_of_power(kHighestAlignment) ? quantum(alignment[s], bits_) : undecided();
      const U32 c = aligned(chain[s], factors[s], quanta[s]);
      totals[s][0] = widen(c, 0);
      totals[s][1] = widen(c, 1);
    }
    for (int k = first; k < first + step_; k += run_) {
      U32 sums[kPanelStrips] = {};
      if (term_rounding_ == UnitRounding::Truncate) {
        sum_products(a, row, b, k, run_, factors, sums);
      } else {
        for (int i = k; i < k + run_; ++i) {
          MOECHECK_UNROLL
          for (int s = 0; s < kPanelStrips; ++s)
            sums[s] += aligned(a.values[i][row] * b[s].values[i], factors[s], quanta[s]);
        }
      }
      MOECHECK_UNROLL
      for (int i = 0; i < 2 * kPanelStrips; ++i) totals[i / 2][i % 2] += widen(sums[i / 2], i % 2);
    }
    MOECHECK_UNROLL
    for (int s = 0; s < kPanelStrips; ++s) {
      chain[s] = narrow(rounded(totals[s][0]), rounded(totals[s][1])) * quanta[s];
    }
  }

  // A term in units of `last_bit`, which is 1 / `scale`.
  [[gnu::always_inline]] U32 aligned(F32 term, F32 scale, F32 last_bit) const {
    const F32 scaled = term * scale;
    if (term_rounding_ == UnitRounding::Even) {
      // Adding 2^23 rounds a smaller float to a whole number, and larger ones are whole.
      const F32 size = magnitude(scaled);
      return to_integer(with_sign(size < 0x1p23F ? (size + 0x1p23F) - 0x1p23F : size, as<U32>(term)));
    }
    const U32 cut = to_integer(scaled);
    if (term_rounding_ == UnitRounding::Truncate) return cut;
    // This compares with the term itself, as `scaled` may have underflowed. A true comparison gives -1.
    return cut + as<U32>(to_float(cut) * last_bit > term);
  }

  F64 rounded(F64 sum) const {
    if (result_rounding_ == UnitRounding::Down) return keep_fraction_bits_down(sum, result_bits_);
    const int dropped = 52 - result_bits_;
    U64 bits = as<U64>(sum);
    // Just under half of the last bit, or exactly half if that bit is odd, makes the cut round to even.
    if (result_rounding_ == UnitRounding::Even)
      bits += (uint64_t{1} << (dropped - 1)) - 1 + (bits >> dropped & 1);
    return keep_fraction_bits(as<F64>(bits), result_bits_);
  }

  int step_ = unit().step;
  int bits_ = unit().aligned_bits;
  int result_bits_ = unit().result_bits;
  UnitRounding term_rounding_ = unit().term_rounding;
  UnitRounding result_rounding_ = unit().result_rounding;
  // So many aligned products, each below 4 * 2^bits_, fit int32.
  int run_ = std::min(step_, 1 << (kMostVectorAlignedBits - bits_));
};

}  // namespace moecheck::MOECHECK_SIMD
