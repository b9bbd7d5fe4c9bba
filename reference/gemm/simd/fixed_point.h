// The exact GEMM in 16-bit integers, for operands with short significands.
//
// Each chunk of a row gets a unit, so small that its dot products just fit int32. Nearly all values are then
// whole numbers of units, and a dot product of pairs takes half of the instructions that doubles would.
// The few values with lower bits are mended one by one:
//
//   a * b = (high(a) + low(a) + rest(a)) * whole(b) + a * rest(b)
//
// high(a), low(a) and whole(b) are int16. Every term is exact, and their sum in doubles is settled as in
// exact_kernels.h.
#pragma once

#include "reference/gemm/simd/sliced_rows.h"

namespace moecheck::MOECHECK_SIMD {

// The rows of a against one panel of b.
class FixedPointPanel {
 public:
  // `out` begins with the first of a's rows.
  void run(const VectorJob& job, const SlicedRows& a, const Operand& b, int64_t first_column,
           std::span<float> out) {
    const int64_t rows = std::ssize(out) / job.b.rows;
    a_scaled_ = job.a.scale_format != nullptr;
    sums_.assign(rows, {});
    mends_.clear();
    for (int s = 0; s < kPanelStrips; ++s) {
      readers_[s].open(b, first_column + int64_t{s} * kLanes);
      extents_[s] = RowExtents();
    }
    const int64_t next = first_column + kPanelRows;
    const int64_t chunks = std::ssize(job.chunks);
    Prefetcher codes(job.b.codes, next, next + kPanelRows, chunks * (kPanelStrips + a.groups()));
    Prefetcher scales(job.b.block_scale, next / job.b.block_rows,
                      ceil_div(next + kPanelRows, job.b.block_rows), chunks);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      rests_.clear();
      for (int s = 0; s < kPanelStrips; ++s) {
        read_padded(readers_[s], job.chunks[chunk], strip_);
        row_scales_[s] = strip_.row_scale;
        cut(s, a, chunk);
        codes.advance();
      }
      scales.advance();
      for (int64_t group = 0; group < a.groups(); ++group) {
        add_group(a, chunk, group,
                  std::span(sums_).subspan(group * kLanes, std::min<int64_t>(kLanes, rows - group * kLanes)));
        codes.advance();
      }
      add_rests(a, chunk);
    }
    settle(job, a, first_column, out);
  }

 private:
  using Slices = SlicedRows::Slices;
  static constexpr int kPairs = kChunkLength / 2;
  static constexpr int kTileRows = kLanes == 16 ? 4 : 2;

  struct Dots {
    U32 strips[kPanelStrips];
  };
  struct alignas(64) Sums {
    F64 halves[kPanelStrips][2];
  };
  // Of one column of the output, for a group of rows.
  struct alignas(sizeof(F64)) Mends {
    F64 halves[2];
  };
  struct Rest {
    double value;  // with its block's scale
    int column;    // of the panel
    const F32* left;
  };

  void cut(int s, const SlicedRows& a, size_t chunk) {
    const F32 unit = extents_[s].open_chunk(strip_);
    const F32 aligner = aligner_for(unit);
    const F32 scale = strip_.block_scales[0];
    U32 has_rest[2];
    for (int half = 0; half < 2; ++half) {
      U32 bits{};
      MOECHECK_PRAGMA(GCC unroll 4)
      for (int pair = kPairs / 2 * (half + 1) - 1; pair >= kPairs / 2 * half; --pair) {
        F32 whole[2];
        MOECHECK_UNROLL
        for (int i = 1; i >= 0; --i) {
          const F32 value = strip_.values[2 * pair + i];
          whole[i] = value + aligner;
          bits = bits + bits - as<U32>(whole[i] - aligner != value);
        }
        pairs_[pair][s] = pair_of(whole[0], whole[1]);
      }
      has_rest[half] = bits;
      factors_[s][half] = widen(unit, half) * widen(scale, half);
    }
    const I32 inexact = (has_rest[0] | has_rest[1]) != 0;
    U32 smallest{};  // of the values that have a rest
    U32 any_bits{};
    for (uint32_t lanes = sign_bits(inexact); lanes != 0; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      uint32_t least = ~0U;
      uint32_t seen = 0;
      for (uint64_t bits = has_rest[0][lane] | uint64_t{has_rest[1][lane]} << 32; bits != 0;
           bits &= bits - 1) {
        const int k = std::countr_zero(bits);
        const float value = *lanes_from(strip_.values[k], lane);
        least = std::min(least, std::bit_cast<uint32_t>(value) & ~kSignBit);
        seen |= std::bit_cast<uint32_t>(value);
        const float rest = value - ((value + aligner[lane]) - aligner[lane]);
        rests_.push_back({double{rest} * scale[lane], s * kLanes + lane, a.column(chunk, k)});
        for (int64_t group = 0; group < a.groups(); group += 64 / sizeof(F32))
          __builtin_prefetch(rests_.back().left + group, 0, 2);
      }
      const I32 here = for_each_lane<I32>([&](int i) { return i; }) == lane;
      smallest = here ? splat(least) : smallest;
      any_bits = here ? splat(seen) : any_bits;
    }
    extents_[s].close_chunk(inexact ? divisor_of(smallest, any_bits) : unit, ~inexact, scale);
  }

  void add_group(const SlicedRows& all, size_t chunk, int64_t group, std::span<Sums> rows) const {
    const Slices& a = all.slices(chunk)[group];
    const auto* next = reinterpret_cast<const std::byte*>(&a + 1);
    constexpr size_t kBytesForRow = offsetof(Slices, low) / kLanes;
    Dots high[kLanes];
    for (size_t row = 0; row < rows.size(); row += kTileRows) {
      MOECHECK_UNROLL
      for (size_t offset = 0; offset < kTileRows * kBytesForRow; offset += 64)
        __builtin_prefetch(next + row * kBytesForRow + offset);
      multiply_tile(lanes_from(a.high[0], row), &high[row]);
      for (size_t i = row; i < row + kTileRows; ++i) {
        if (const uint32_t bits = *lanes_from(a.has_low, i); bits != 0)
          __builtin_prefetch(&a.low[std::countr_zero(bits)]);
      }
    }
    for (size_t row = 0; row < rows.size(); ++row) add_row(a, row, high[row], rows[row]);
    for (uint32_t lanes = sign_bits((a.has_rest[0] | a.has_rest[1]) != 0); lanes != 0; lanes &= lanes - 1) {
      // Lanes past the last row repeat it.
      if (const size_t lane = std::countr_zero(lanes); lane < rows.size())
        add_rest_of_a(all, chunk, group, lane, rows[lane]);
    }
  }

  // By itself, so that the sums stay in registers. `left` points to the first row's lane.
  [[gnu::noinline]] void multiply_tile(const uint32_t* left, Dots* __restrict dots) const {
    U32 sums[kTileRows][kPanelStrips] = {};
    MOECHECK_PRAGMA(GCC unroll 32)
    for (int pair = 0; pair < kPairs; ++pair) {
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) {
        const U32 right = in_register(pairs_[pair][s]);
        MOECHECK_UNROLL
        for (int i = 0; i < kTileRows; ++i)
          sums[i][s] = in_order(sums[i][s] + dot_pairs(splat(left[pair * kLanes + i]), right));
      }
    }
    MOECHECK_UNROLL
    for (int i = 0; i < kTileRows * kPanelStrips; ++i)
      dots[i / kPanelStrips].strips[i % kPanelStrips] = sums[i / kPanelStrips][i % kPanelStrips];
  }

  [[gnu::always_inline]] void add_row(const Slices& a, size_t row, const Dots& high,
                                      Sums& __restrict sums) const {
    const double factor = *lanes_from(a.factor[0], row);
    uint32_t bits = *lanes_from(a.has_low, row);
    if (bits == 0)
      return add_scaled(factor, sums, [&](int s, int half) { return widen_stored(high.strips[s], half); });
    U32 low[kPanelStrips] = {};
    for (; bits != 0; bits &= bits - 1) {
      const int pair = std::countr_zero(bits);
      const U32 left = splat(*lanes_from(a.low[pair], row));
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) low[s] += dot_pairs(left, pairs_[pair][s]);
    }
    add_scaled(factor, sums, [&](int s, int half) {
      return multiply_add(widen(low[s], half), splat(double{SlicedRows::kLowUnit}),
                          widen_stored(high.strips[s], half));
    });
  }

  // `units` gives a dot product in the units of both sides.
  template <typename Units>
  [[gnu::always_inline]] void add_scaled(double left_factor, Sums& sums, const Units& units) const {
    MOECHECK_UNROLL
    for (int j = 0; j < 2 * kPanelStrips; ++j) {
      F64& sum = sums.halves[j / 2][j % 2];
      sum = multiply_add(units(j / 2, j % 2), factors_[j / 2][j % 2] * left_factor, sum);
    }
  }

  [[gnu::noinline]] void add_rest_of_a(const SlicedRows& all, size_t chunk, int64_t group, size_t lane,
                                       Sums& sums) const {
    const Slices& a = all.slices(chunk)[group];
    const float aligner = aligner_for(a.unit)[lane];
    const float low_aligner = aligner * SlicedRows::kLowUnit;
    Sums dots{};
    for (uint64_t bits = a.has_rest[0][lane] | uint64_t{a.has_rest[1][lane]} << 32; bits != 0;
         bits &= bits - 1) {
      const int k = std::countr_zero(bits);
      float rest = all.column(chunk, k)[group][lane];
      rest -= (rest + aligner) - aligner;
      rest -= (rest + low_aligner) - low_aligner;
      for (int j = 0; j < 2 * kPanelStrips; ++j) {
        const U32 whole = as<U32>(as<I32>(pairs_[k / 2][j / 2] << (k % 2 == 0 ? 16 : 0)) >> 16);
        dots.halves[j / 2][j % 2] += widen(whole, j % 2) * double{rest};
      }
    }
    add_scaled(a.scale[lane], sums, [&](int s, int half) { return dots.halves[s][half]; });
  }

  // These have sums of their own, whose many roundings are then too small to count.
  void add_rests(const SlicedRows& a, size_t chunk) {
    const int64_t groups = a.groups();
    if (!rests_.empty()) mends_.resize(kPanelRows * groups);
    Mends scales[kMostSlicedRows / kLanes];
    for (int64_t i = 0; i < 2 * groups && a_scaled_; ++i)
      scales[i / 2].halves[i % 2] = widen(a.slices(chunk)[i / 2].scale, i % 2 != 0);
    for (const Rest& rest : rests_) {
      Mends* mends = &mends_[rest.column * groups];
      const auto add = [&, value = splat(rest.value), left = rest.left](const auto& scaled) {
        for (int64_t group = 0; group < groups; ++group) {
          MOECHECK_UNROLL
          for (int half = 0; half < 2; ++half) {
            F64& sum = mends[group].halves[half];
            sum = multiply_add(scaled(widen(left[group], half), group, half), value, sum);
          }
        }
      };
      if (a_scaled_) {
        add([&](F64 left, int64_t group, int half) { return left * scales[group].halves[half]; });
      } else {
        add([&](F64 left, int64_t, int) { return left; });
      }
    }
  }

  void settle(const VectorJob& job, const SlicedRows& a, int64_t first_column, std::span<float> out) {
    // A chunk adds to the sum up to twice. The rests of b are below 2^-12 of its norm.
    const int64_t roundings = 2 * std::ssize(job.chunks) + (job.a.cols >> 12) + 8;
    const double relative_error = static_cast<double>(roundings) * 0x1p-53 * kNormMargin;
    Extent right[kPanelStrips];
    for (int s = 0; s < kPanelStrips; ++s) right[s] = extents_[s].extent(row_scales_[s]);
    for (int64_t row = 0; row < std::ssize(sums_); ++row) {
      F32 results[kPanelStrips];
      for (int s = 0; s < kPanelStrips; ++s) {
        F64(&sums)[2] = sums_[row].halves[s];
        for (int half = 0; half < 2 && !mends_.empty(); ++half) {
          sums[half] += for_each_lane<F64>([&](int64_t lane) {
            const int64_t column = s * kLanes + half * (kLanes / 2) + lane;
            return *lanes_from(mends_[column * a.groups()].halves[0], row);
          });
        }
        results[s] = settled(sums, 1, a.extent(row / kLanes), row % kLanes, right[s], relative_error);
      }
      std::memcpy(&out[row * job.b.rows + first_column], results,
                  std::min(kPanelRows, job.b.rows - first_column) * sizeof(float));
    }
  }

  Strip strip_;
  U32 pairs_[kPairs][kPanelStrips];
  F64 factors_[kPanelStrips][2];  // the unit times the block's scale
  F32 row_scales_[kPanelStrips];
  RowExtents extents_[kPanelStrips];
  std::array<StripReader, kPanelStrips> readers_;
  std::vector<Sums> sums_;    // [row]
  std::vector<Rest> rests_;   // of b, in this chunk
  std::vector<Mends> mends_;  // [column][group]; empty until there is a rest
  bool a_scaled_ = false;
};

// How to read an operand so that each chunk has one scale, if that can be done exactly.
inline std::optional<OperandPlan> with_one_scale_in_chunk(const Matrix& matrix, OperandPlan plan) {
  if (plan.block_scales == BlockScales::Absent || matrix.block_cols >= matrix.cols ||
      matrix.block_cols % kChunkLength == 0)
    return plan;
  if (matrix.format->bits > 8 || matrix.scale_format->bits > 8) return std::nullopt;
  plan.block_scales = BlockScales::InValues;
  return plan;
}

// Whether it has done the job. With longer significands, too many values would have a rest.
inline bool run_fixed_point(const VectorJob& job) {
  // bf16 gains little, and would lose where two units multiply 512 bits of doubles.
  constexpr int kMostMantissaBits = kLanes == 16 ? kE4m3.mantissa_bits : kBf16.mantissa_bits;
  constexpr int64_t kMostValuesInPass = int64_t{1} << 20;
  if (job.plan.scaling != Scaling::Exact || job.a.format->bits > 16 ||
      job.b.format->mantissa_bits > kMostMantissaBits)
    return false;
  const std::optional<OperandPlan> a_plan = with_one_scale_in_chunk(job.a, job.plan.a);
  const std::optional<OperandPlan> b_plan = with_one_scale_in_chunk(job.b, job.plan.b);
  if (!a_plan || !b_plan) return false;
  const Operand a{job.a, *a_plan, plain_order()};
  const Operand b{job.b, *b_plan, plain_order()};
  const int64_t pass_rows =
      rows_in_pass(job.a.rows, std::min(kMostValuesInPass / job.a.cols, kMostSlicedRows));
  // Kept from call to call, as fresh pages would cost more than a small GEMM.
  thread_local SlicedRows kept_rows;
  SlicedRows& sliced = kept_rows;
  for (int64_t first = 0; first < job.a.rows; first += pass_rows) {
    const int64_t rows = std::min(pass_rows, job.a.rows - first);
    sliced.read(job, a, first, rows);
    for_each_panel(job.b, [&](int64_t first_column) {
      thread_local const auto panel = std::make_unique<FixedPointPanel>();
      panel->run(job, sliced, b, first_column, job.out.subspan(first * job.b.rows, rows * job.b.rows));
    });
  }
  return true;
}

}  // namespace moecheck::MOECHECK_SIMD
