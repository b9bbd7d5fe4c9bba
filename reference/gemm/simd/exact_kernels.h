// The unit `exact`. Products are exact in doubles or in integers. Their sum in doubles is either provably
// exact too, or has an error bound that decides nearly every rounding to fp32.
#pragma once

#include "reference/gemm/simd/kernel.h"

namespace moecheck::MOECHECK_SIMD {

// The weight of the lowest set bit of a significand in [1, 2).
inline F32 lowest_bit(U32 bits) {
  const U32 significand = bits | (1U << kFractionBits);
  return to_float(significand & -significand) * 0x1p-23F;
}

// A power of two that divides some values, or 0: from the least magnitude but zero, and all their bits.
inline F32 divisor_of(U32 smallest, U32 any_bits) { return binade(as<F32>(smallest)) * lowest_bit(any_bits); }

// A power of two that divides x, or 0.
inline F64 quantum_of(F32 x, int half) {
  return widen(binade(x), half) * widen(lowest_bit(as<U32>(x)), half);
}

inline constexpr double kNormMargin = 1.01;  // for the norms' own errors
inline constexpr double kNoQuantum = 0x1p300;

// Of a piece of each row, with the row's scale if the sum includes it.
struct alignas(sizeof(F64)) Extent {
  F64 scale[2];
  F64 norm[2];
  F64 quantum[2];  // a power of two that divides every value
};

inline Extent extent_of(const F64 (&energy)[2], const F64 (&quantum)[2], F32 scale) {
  Extent result;
  for (int half = 0; half < 2; ++half) {
    result.scale[half] = widen(scale, half);
    result.norm[half] = sqrt(energy[half]) * widen(magnitude(scale), half);
    result.quantum[half] = quantum[half] * quantum_of(scale, half);
  }
  return result;
}

// Rounds the sums of one row of `left` with the rows of `right`. They count in multiples of `unit`.
[[gnu::always_inline]] inline F32 settled(const F64 (&sums)[2], double unit, const Extent& left, size_t row,
                                          const Extent& right, double relative_error) {
  const size_t side = row / (kLanes / 2);
  const size_t lane = row % (kLanes / 2);
  F64 low[2];
  F64 high[2];
  MOECHECK_UNROLL
  for (int half = 0; half < 2; ++half) {
    // By Cauchy and Schwarz, no partial sum exceeds the product of the norms.
    const F64 bound = right.norm[half] * left.norm[side][lane];
    const F64 exact_below = right.quantum[half] * (left.quantum[side][lane] * (0x1p53 / kNormMargin));
    const F64 error = bound < exact_below ? F64{} : bound * relative_error;
    const F64 sum = sums[half] * (right.scale[half] * (left.scale[side][lane] * unit)) + 0.0;
    low[half] = sum - error;
    high[half] = sum + error;
  }
  const F32 result = narrow(low[0], low[1]);
  return as<U32>(result) == as<U32>(narrow(high[0], high[1])) ? result : undecided();
}

class ExactKernel : public Kernel {
 public:
  explicit ExactKernel(const VectorJob& job) : Kernel(job) {
    for (const Side side : {Side::A, Side::B}) {
      if (operand(side).block_scales != BlockScales::InUnit) continue;
      scaled_ = true;
      const Matrix& matrix = side == Side::A ? job.a : job.b;
      if (matrix.block_cols >= matrix.cols) continue;
      run_ = static_cast<int>(std::gcd(run_, matrix.block_cols));
      for (const Piece& piece : job.plan.pieces) run_ = static_cast<int>(std::gcd(run_, piece.begin));
    }
    // A product meets the additions of its run and those of the runs, and a few roundings at the end.
    const int64_t roundings = run_ + ceil_div(job.plan.pieces[0].end, run_) + 4;
    relative_error_ = static_cast<double>(roundings) * 0x1p-53 * kNormMargin;
  }

 protected:
  // Sums of products are taken over runs of this many columns, under one scale on each side.
  int run_length() const { return run_; }

  void measure(Side side, const Chunk& chunk, const Strip& previous, Strip& strip) const {
    for (int half = 0; half < 2; ++half) {
      strip.energy[half] = chunk.starts_piece ? F64{} : previous.energy[half];
      strip.quantum[half] = chunk.starts_piece ? splat(kNoQuantum) : previous.quantum[half];
    }
    if (operand(side).block_scales != BlockScales::InUnit)
      return measure_run(0, chunk.padded, splat(1.0F), strip);
    for (int first = 0; first < chunk.padded; first += run_) {
      measure_run(first, std::min(first + run_, chunk.padded), strip.block_scales[first / kScaleLength],
                  strip);
    }
  }

  // Adds the sum of the run that starts at `first`.
  [[gnu::always_inline]] void add_run(F64 sum, const Strip& a, size_t row, const Strip& b, int half,
                                      int first, F64& total) const {
    if (!scaled_) {
      total += sum;
      return;
    }
    const double left = a.block_scales[first / kScaleLength][row];
    total = multiply_add(sum, widen(b.block_scales[first / kScaleLength], half) * left, total);
  }

  // Rounds the sums of a piece. They count in multiples of `unit`.
  void settle(const Strip& a, const Panel& b, std::span<RowSums> rows, double unit) const {
    const Extent left = extent(a);
    for (int s = 0; s < kPanelStrips; ++s) {
      const Extent right = extent(b[s]);
      for (size_t row = 0; row < rows.size(); ++row) {
        rows[row].chain[s] = settled(rows[row].wide[s], unit, left, row, right, relative_error_);
        rows[row].wide[s][0] = rows[row].wide[s][1] = F64{};
      }
    }
  }

 private:
  Extent extent(const Strip& strip) const {
    return extent_of(strip.energy, strip.quantum,
                     job().plan.scaling == Scaling::Exact ? strip.row_scale : splat(1.0F));
  }

  static void measure_run(int first, int end, F32 scale, Strip& strip) {
    F32 squares[4] = {};
    U32 below_smallest = ~U32{};
    U32 any_bits{};
    for (int k = first; k < end; k += 4) {
      MOECHECK_UNROLL
      for (int i = 0; i < 4; ++i) {
        const F32 value = strip.values[k + i];
        squares[i] = multiply_add(value, value, squares[i]);
        below_smallest = min(below_smallest, as<U32>(magnitude(value)) - 1);
        any_bits |= as<U32>(value);
      }
    }
    // The constant stands for squares that underflowed.
    const F32 smallest = as<F32>(below_smallest + 1);
    const F32 energy =
        (squares[0] + squares[1]) + (squares[2] + squares[3]) + (smallest == 0 ? F32{} : splat(0x1p-120F));
    const F32 divisor = divisor_of(below_smallest + 1, any_bits);
    for (int half = 0; half < 2; ++half) {
      const F64 scaled_energy = widen(energy, half) * widen(scale, half) * widen(scale, half);
      const F64 quantum = widen(divisor, half) * quantum_of(scale, half);
      strip.energy[half] += scaled_energy;
      strip.quantum[half] = min(strip.quantum[half], scaled_energy == 0 ? splat(kNoQuantum) : quantum);
    }
  }

  int run_ = kChunkLength;
  bool scaled_ = false;
  double relative_error_ = 0;
};

class DoubleKernel final : public ExactKernel {
 public:
  using ExactKernel::ExactKernel;

  void prepare(Side side, const Chunk& chunk, const Strip& previous, Strip& strip) const override {
    measure(side, chunk, previous, strip);
    if (side == Side::B) return;
    for (int k = 0; k < chunk.padded; ++k) {
      for (int half = 0; half < 2; ++half) strip.doubles[k][half] = widen(strip.values[k], half);
    }
  }

  void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    run_tiles<kTile>(chunk, a, b, 0, rows);
    if (chunk.ends_piece) settle(a, b, rows, 1);
  }

 private:
  static constexpr int kTile = kLanes == 16 ? 8 : 4;  // rows times strips: half of the registers

  template <int Rows>
  void run_tiles(const Chunk& chunk, const Strip& a, const Panel& b, size_t row,
                 std::span<RowSums> rows) const {
    constexpr int kStrips = std::min(kTile / Rows, kPanelStrips);
    for (; row + Rows <= rows.size(); row += Rows) {
      for (int s = 0; s < kPanelStrips; s += kStrips) {
        for (int first = 0; first < chunk.length; first += run_length()) {
          run_tile<Rows, kStrips>(a, row, b, s, first, std::min(first + run_length(), chunk.length),
                                  &rows[row]);
        }
      }
    }
    if constexpr (Rows > 1) run_tiles<Rows / 2>(chunk, a, b, row, rows);
  }

  template <int Rows, int Strips>
  void run_tile(const Strip& a, size_t row, const Panel& b, int strip, int first, int end,
                RowSums* __restrict rows) const {
    F64 sums[Rows][2 * Strips] = {};
    for (int k = first; k < end; ++k) {
      const double* left = lanes_from(a.doubles[k][0], row);
      __builtin_prefetch(lanes_from((&a + 1)->doubles[k][0], row), 0, 2);
      F64 right[2 * Strips];
      MOECHECK_UNROLL
      for (int j = 0; j < 2 * Strips; ++j) right[j] = widen(b[strip + j / 2].values[k], j % 2);
      MOECHECK_UNROLL
      for (int i = 0; i < Rows; ++i) {
        MOECHECK_UNROLL
        for (int j = 0; j < 2 * Strips; ++j) sums[i][j] = multiply_add(splat(left[i]), right[j], sums[i][j]);
      }
    }
    MOECHECK_UNROLL
    for (int i = 0; i < Rows; ++i) {
      MOECHECK_UNROLL
      for (int j = 0; j < 2 * Strips; ++j) {
        add_run(sums[i][j], a, row + i, b[strip + j / 2], j % 2, first, rows[i].wide[strip + j / 2][j % 2]);
      }
    }
  }
};

}  // namespace moecheck::MOECHECK_SIMD
