// Operands of int8, int4 and e2m1, whose dot products are exact in int16 pairs.
#pragma once

#include "reference/gemm/simd/exact_kernels.h"

namespace moecheck::MOECHECK_SIMD {

// e2m1 has halves, so values are doubled, and a dot product is in quarters.
inline constexpr float kPairFactor = 2;
inline constexpr double kPairUnit = 0.25;

inline void make_pairs(const Chunk& chunk, float factor, Strip& strip) {
  for (int k = 0; k < chunk.padded; k += 2) {
    strip.pairs[k / 2] =
        (to_integer(strip.values[k] * factor) & 0xFFFF) | to_integer(strip.values[k + 1] * factor) << 16;
  }
}

// Adds the dot products over the columns [first, end).
template <int Rows>
[[gnu::always_inline]] inline void add_dots(const Strip& a, size_t row, const Panel& b, int first, int end,
                                            U32 (&sums)[Rows][kPanelStrips]) {
  for (int pair = first / 2; pair < end / 2; ++pair) {
    const auto* left = lanes_from(a.pairs[pair], row);
    MOECHECK_UNROLL
    for (int s = 0; s < kPanelStrips; ++s) {
      const U32 right = in_register(b[s].pairs[pair]);
      MOECHECK_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i][s] += dot_pairs(splat(left[i]), right);
    }
  }
}

class ExactIntegerKernel final : public ExactKernel {
 public:
  using ExactKernel::ExactKernel;

  void prepare(Side side, const Chunk& chunk, const Strip& previous, Strip& strip) const override {
    measure(side, chunk, previous, strip);
    make_pairs(chunk, kPairFactor, strip);
  }

  void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    size_t row = 0;
    for (; row + kTileRows <= rows.size(); row += kTileRows)
      run_tile<kTileRows>(chunk, a, row, b, &rows[row]);
    for (; row < rows.size(); ++row) run_tile<1>(chunk, a, row, b, &rows[row]);
    if (chunk.ends_piece) settle(a, b, rows, kPairUnit);
  }

 private:
  static constexpr int kTileRows = kLanes == 16 ? 4 : 2;

  template <int Rows>
  void run_tile(const Chunk& chunk, const Strip& a, size_t row, const Panel& b,
                RowSums* __restrict rows) const {
    for (int first = 0; first < chunk.padded; first += run_length()) {
      U32 sums[Rows][kPanelStrips] = {};
      add_dots(a, row, b, first, std::min(first + run_length(), chunk.padded), sums);
      MOECHECK_UNROLL
      for (int i = 0; i < Rows; ++i) {
        MOECHECK_UNROLL
        for (int j = 0; j < 2 * kPanelStrips; ++j) {
          add_run(widen(sums[i][j / 2], j % 2), a, row + i, b[j / 2], j % 2, first,
                  rows[i].wide[j / 2][j % 2]);
        }
      }
    }
  }
};

// The int8 units. Until a piece ends, `chain` holds the bits of its int32.
class Int8Kernel final : public Kernel {
 public:
  using Kernel::Kernel;

  void prepare(Side /*side*/, const Chunk& chunk, const Strip& /*previous*/, Strip& strip) const override {
    make_pairs(chunk, 1, strip);
  }

  void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    for (size_t row = 0; row < rows.size(); ++row) {
      U32 sums[1][kPanelStrips] = {};
      add_dots(a, row, b, 0, chunk.padded, sums);
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) {
        const U32 sum = sums[0][s] + as<U32>(rows[row].chain[s]);
        rows[row].chain[s] = chunk.ends_piece ? to_float(sum) : as<F32>(sum);
      }
    }
  }
};

// Blackwell's FP4 unit: a chunk is one step, of four groups.
class GroupedKernel final : public Kernel {
 public:
  using Kernel::Kernel;

  // Once the pairs are made, `values` is free to hold each group's scale, and the power of two of its
  // exponent.
  void prepare(Side side, const Chunk& chunk, const Strip& /*previous*/, Strip& strip) const override {
    make_pairs(chunk, kPairFactor, strip);
    const bool scaled = operand(side).block_scales == BlockScales::InUnit;
    const Format& format = scaled ? *(side == Side::A ? job().a : job().b).scale_format : kE8m0;
    const F32 least = splat(std::ldexp(1.0F, format.min_exponent()));
    for (int group = 0; group < kGroups; ++group) {
      strip.values[group] = scaled ? magnitude(strip.block_scales[group]) : splat(1.0F);
      strip.values[kGroups + group] = max(binade(strip.values[group]), least);
    }
  }

  void accumulate(const Chunk& /*chunk*/, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    for (size_t row = 0; row < rows.size(); ++row) {
      U32 dots[kGroups][1][kPanelStrips] = {};
      for (int group = 0; group < kGroups; ++group) {
        add_dots(a, row, b, group * kScaleLength, (group + 1) * kScaleLength, dots[group]);
      }
      for (int s = 0; s < kPanelStrips; ++s) {
        F32& c = rows[row].chain[s];
        F64 halves[2];
        MOECHECK_UNROLL
        for (int half = 0; half < 2; ++half) {
          F64 terms[kGroups + 1] = {widen(c, half)};
          F64 top = max(binade(terms[0]), splat(0x1p-300));
          MOECHECK_UNROLL
          for (int group = 0; group < kGroups; ++group) {
            const auto both = [&](int i) {
              return widen(b[s].values[i], half) * static_cast<double>(a.values[i][row]);
            };
            terms[group + 1] = widen(dots[group][0][s], half) * both(group) * kPairUnit;
            top = max(top, terms[group + 1] == 0 ? F64{} : both(kGroups + group));
          }
          halves[half] = cut_sum(terms, top);
        }
        c = narrow(halves[0], halves[1]);
      }
    }
  }

 private:
  static constexpr int kGroups = kChunkLength / kScaleLength;
  static constexpr double kAligned = 0x1p35;

  // Results outside fp32's normal range are left undecided.
  [[gnu::always_inline]] static F64 cut_sum(const F64 (&terms)[kGroups + 1], F64 top) {
    const F64 factor = reciprocal(top) * kAligned;
    F64 sum{};
    MOECHECK_UNROLL
    for (const F64& term : terms) sum += trunc(term * factor);
    sum = keep_fraction_bits(sum * (top * (1 / kAligned)), kFractionBits);
    const F64 size = sum == 0 ? splat(1.0) : binade(sum);
    const F64 nan = splat(std::numeric_limits<double>::quiet_NaN());
    return size < 0x1p-126 ? nan : size > 0x1p127 ? nan : sum;
  }
};

}  // namespace moecheck::MOECHECK_SIMD
