// Units that are made of IEEE fp32 operations, and so need no special cases.
#pragma once

#include "reference/gemm/simd/kernel.h"

namespace moecheck::MOECHECK_SIMD {

template <bool Fused>
class SequentialKernel final : public Kernel {
 public:
  using Kernel::Kernel;

  void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    size_t row = 0;
    for (; row + 2 <= rows.size(); row += 2) run<2>(chunk, a, b, row, rows);
    if (row < rows.size()) run<1>(chunk, a, b, row, rows);
  }

 private:
  template <int Rows>
  static void run(const Chunk& chunk, const Strip& a, const Panel& b, size_t row, std::span<RowSums> rows) {
    constexpr int kChains = Rows * kPanelStrips;
    F32 c[kChains];
    MOECHECK_UNROLL
    for (int i = 0; i < kChains; ++i) c[i] = rows[row + i / kPanelStrips].chain[i % kPanelStrips];
    for (int k = 0; k < chunk.length; ++k) {
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) {
        const F32 right = in_register(b[s].values[k]);
        MOECHECK_UNROLL
        for (int i = s; i < kChains; i += kPanelStrips) {
          const F32 left = splat(a.values[k][row + i / kPanelStrips]);
          c[i] = Fused ? fma(left, right, c[i]) : c[i] + left * right;
        }
      }
    }
    MOECHECK_UNROLL
    for (int i = 0; i < kChains; ++i) rows[row + i / kPanelStrips].chain[i % kPanelStrips] = c[i];
  }
};

class PairwiseKernel final : public Kernel {
 public:
  using Kernel::Kernel;

  void prepare(Side side, const Chunk& chunk, const Strip& /*previous*/, Strip& strip) const override {
    const float least = least_normal(*operand(side).format);
    for (int k = 0; k < chunk.padded; ++k) {
      strip.values[k] = magnitude(strip.values[k]) < least ? F32{} : strip.values[k];
    }
  }

  void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    const int step = unit().step;
    for (size_t row = 0; row < rows.size(); ++row) {
      for (int k = 0; k < chunk.length; k += step) {
        for (int s = 0; s < kPanelStrips; ++s) {
          F32 sum = pair(a, row, b[s], k);
          if (step == 4) sum = flush(sum + pair(a, row, b[s], k + 2));
          rows[row].chain[s] = flush((rows[row].chain[s] + 0.0F) + sum);
        }
      }
    }
  }

 private:
  static F32 flush(F32 x) { return (as<U32>(x) & kExponentBits) == 0 ? with_sign(F32{}, as<U32>(x)) : x; }

  // A product that is -0 where the unit has +0 cannot show: the accumulator that it meets is never -0.
  static F32 pair(const Strip& a, size_t row, const Strip& b, int k) {
    return flush(flush(a.values[k][row] * b.values[k]) + flush(a.values[k + 1][row] * b.values[k + 1]));
  }
};

}  // namespace moecheck::MOECHECK_SIMD
