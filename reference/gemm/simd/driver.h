// The loops around a kernel. Strips of a are read once and kept. Each panel of b is read a chunk at a time,
// and meets all of them while it is in the cache, so b is never unpacked in memory.
#pragma once

#include "reference/gemm/simd/aligned_kernels.h"
#include "reference/gemm/simd/declared_kernel.h"
#include "reference/gemm/simd/few_rows.h"
#include "reference/gemm/simd/fixed_point.h"
#include "reference/gemm/simd/float_kernels.h"
#include "reference/gemm/simd/integer_kernels.h"
#include "reference/gemm/simd/short_sum_kernel.h"

namespace moecheck::MOECHECK_SIMD {

// What the strips of a may take. Rows beyond that go in further passes over b.
inline constexpr int64_t kBytesForA = int64_t{8} << 20;
inline constexpr int64_t kMostRowsInPass = 256;

inline std::unique_ptr<Kernel> make_truncating_kernel(const VectorJob& job) {
  const MatrixUnit& unit = *job.plan.unit;
  const auto is = [&](int step, int bits) {
    return unit.step == step && unit.aligned_bits == bits &&
           unit.result_bits == std::min(bits, kFractionBits) &&
           unit.term_rounding == UnitRounding::Truncate && unit.result_rounding == UnitRounding::Truncate;
  };
  const auto plain_fp8 = [](const OperandPlan& side) {
    return side.format->bits <= 8 && side.block_scales != BlockScales::InUnit;
  };
  const bool short_sum = plain_fp8(job.plan.a) && plain_fp8(job.plan.b);
  if (is(8, 24)) return std::make_unique<TruncatingKernel<8, 24>>(job);
  if (is(8, 25)) return std::make_unique<TruncatingKernel<8, 25>>(job);
  if (short_sum && is(16, 13)) return std::make_unique<ShortSumKernel<16, 13>>(job);
  if (is(16, 25)) return std::make_unique<TruncatingKernel<16, 25>>(job);
  if (short_sum && is(32, 13)) return std::make_unique<ShortSumKernel<32, 13>>(job);
  if (is(32, 25)) return std::make_unique<TruncatingKernel<32, 25>>(job);
  return std::make_unique<DeclaredKernel>(job);
}

inline std::unique_ptr<Kernel> make_kernel(const VectorJob& job) {
  switch (job.plan.unit->algorithm) {
    case UnitAlgorithm::Exact:
      if (has_integer_operands(job)) return std::make_unique<ExactIntegerKernel>(job);
      return std::make_unique<DoubleKernel>(job);
    case UnitAlgorithm::Fma:
      return std::make_unique<SequentialKernel<true>>(job);
    case UnitAlgorithm::MulAdd:
      return std::make_unique<SequentialKernel<false>>(job);
    case UnitAlgorithm::Truncated:
      return make_truncating_kernel(job);
    case UnitAlgorithm::WidenedChained:
    case UnitAlgorithm::WidenedLateAdd:
      return std::make_unique<TruncatingKernel<16, 25>>(job);  // each step is two of sm90's
    case UnitAlgorithm::Grouped:
      return std::make_unique<GroupedKernel>(job);
    case UnitAlgorithm::Pairwise:
      return std::make_unique<PairwiseKernel>(job);
    case UnitAlgorithm::RoundDown:
      return std::make_unique<RoundDownKernel<1>>(job);
    case UnitAlgorithm::RoundDownEvenOdd:
      return std::make_unique<RoundDownKernel<2>>(job);
    case UnitAlgorithm::Wrapping:
    case UnitAlgorithm::Saturating:
      return std::make_unique<Int8Kernel>(job);
  }
  return nullptr;
}

// Some rows of a against all of b.
class Pass {
 public:
  Pass(const VectorJob& job, const Kernel& kernel, const Operand& a, const Operand& b, int64_t first_row,
       int64_t rows)
      : job_(job),
        kernel_(kernel),
        a_(a),
        b_(b),
        first_row_(first_row),
        rows_(rows),
        groups_(ceil_div(rows, kLanes)),
        round_split_(job.plan.split_format != nullptr ? *job.plan.split_format : kF32) {}

  void run() {
    // Kept from call to call, as fresh pages would cost more than a small GEMM.
    thread_local std::vector<Strip> strips;
    strips.resize(
        std::max(strips.size(), groups_ * job_.chunks.size() + 1));  // kernels may prefetch the next
    a_strips_ = strips.data();
    parallel_for(groups_, [&](int64_t group) { read_a(group); });
    for_each_panel(job_.b, [&](int64_t first_column) {
      thread_local const auto workspace = std::make_unique<Workspace>();
      run_panel(first_column, *workspace);
    });
  }

 private:
  struct Workspace {
    Panel panel;
    std::array<StripReader, kPanelStrips> readers;
    std::vector<RowSums> sums;
  };

  Strip& a_strip(size_t chunk, int64_t group) const { return a_strips_[chunk * groups_ + group]; }

  void read_a(int64_t group) const {
    StripReader reader;
    reader.open(a_, first_row_ + group * kLanes);
    for (size_t i = 0; i < job_.chunks.size(); ++i) {
      reader.read(job_.chunks[i], a_strip(i, group));
      kernel_.prepare(Side::A, job_.chunks[i], a_strip(i == 0 ? 0 : i - 1, group), a_strip(i, group));
    }
  }

  void run_panel(int64_t first_column, Workspace& work) const {
    work.sums.resize(rows_);
    std::memset(work.sums.data(), 0, rows_ * sizeof(RowSums));
    for (int64_t s = 0; s < kPanelStrips; ++s) work.readers[s].open(b_, first_column + s * kLanes);
    const int64_t next = first_column + kPanelRows;
    const int64_t chunks = std::ssize(job_.chunks);
    Prefetcher codes(job_.b.codes, next, next + kPanelRows, chunks * (int64_t{2} * kPanelStrips + groups_));
    Prefetcher scales(job_.b.block_scale, next / job_.b.block_rows,
                      ceil_div(next + kPanelRows, job_.b.block_rows), chunks);
    for (size_t i = 0; i < job_.chunks.size(); ++i) {
      const Chunk& chunk = job_.chunks[i];
      for (int s = 0; s < kPanelStrips; ++s) {
        work.readers[s].read(chunk, work.panel[s]);
        codes.advance();
        kernel_.prepare(Side::B, chunk, work.panel[s], work.panel[s]);
        codes.advance();
      }
      scales.advance();
      for (int64_t group = 0; group < groups_; ++group) {
        const std::span<RowSums> sums(&work.sums[group * kLanes],
                                      std::min<int64_t>(kLanes, rows_ - group * kLanes));
        if (job_.plan.scaling == Scaling::BlockRescaled && chunk.starts_piece && i > 0 &&
            !job_.chunks[i - 1].ends_part)
          unscale_parts(a_strip(i, group), work.panel, sums);
        kernel_.accumulate(chunk, a_strip(i, group), work.panel, sums);
        codes.advance();
        if (chunk.ends_piece) add_pieces(a_strip(i, group), work.panel, sums);
        if (chunk.ends_part) add_parts(a_strip(i, group), work.panel, sums);
      }
    }
    const int64_t columns = std::min(kPanelRows, job_.b.rows - first_column);
    for (int64_t row = 0; row < rows_; ++row) {
      std::memcpy(&job_.out[(first_row_ + row) * job_.b.rows + first_column], work.sums[row].total,
                  columns * sizeof(float));
    }
  }

  static F32 add_piece(Scaling scaling, F32 part, F32 piece, F32 sa, F32 sb) {
    if (scaling == Scaling::Exact) return piece;
    if (scaling == Scaling::Block) return fma(piece * sa, sb, part);
    if (scaling == Scaling::BlockSwapped) return fma(piece * sb, sa, part);
    if (scaling == Scaling::BlockProduct) return fma(piece, sa * sb, part);
    if (scaling == Scaling::BlockUnfused) return part + (piece * sa) * sb;
    if (scaling == Scaling::BlockRescaled) return part + piece * (sa * sb);
    return part + piece;
  }

  // The sum so far goes back into the unit, in the next piece's scale.
  static void unscale_parts(const Strip& a, const Panel& b, std::span<RowSums> rows) {
    constexpr float kLargestStart = 0x1p100F;
    constexpr float kLeastStart = 0x1p-80F;
    for (size_t row = 0; row < rows.size(); ++row) {
      for (int s = 0; s < kPanelStrips; ++s) {
        const F32 scales = splat(a.block_scales[0][row]) * b[s].block_scales[0];
        float reciprocal = 0;
        for (int lane = 0; lane < kLanes; ++lane) {
          if (lane == 0 || scales[lane] != scales[lane - 1]) reciprocal = nvidia::rcp(scales[lane]);
          const float start = rows[row].part[s][lane] * reciprocal;
          const bool in_range =
              start == 0 || (std::fabs(start) > kLeastStart && std::fabs(start) < kLargestStart);
          rows[row].chain[s][lane] = in_range ? start : 0;
          rows[row].part[s][lane] = in_range ? 0 : std::numeric_limits<float>::quiet_NaN();
        }
      }
    }
  }

  void add_pieces(const Strip& a, const Panel& b, std::span<RowSums> rows) const {
    const Scaling scaling = job_.plan.scaling;
    for (size_t row = 0; row < rows.size(); ++row) {
      const F32 sa = splat(a.block_scales[0][row]);
      for (int s = 0; s < kPanelStrips; ++s) {
        rows[row].part[s] =
            add_piece(scaling, rows[row].part[s], rows[row].chain[s], sa, b[s].block_scales[0]);
        rows[row].chain[s] = F32{};
      }
    }
  }

  void add_parts(const Strip& a, const Panel& b, std::span<RowSums> rows) const {
    const GemmPlan& plan = job_.plan;
    for (size_t row = 0; row < rows.size(); ++row) {
      const float sa = a.row_scale[row];
      for (int s = 0; s < kPanelStrips; ++s) {
        F32 part = rows[row].part[s];
        if (plan.scaling != Scaling::Exact) {
          part = plan.scaling == Scaling::Row ? (part * b[s].row_scale) * sa : part * (sa * b[s].row_scale);
        }
        F32& total = rows[row].total[s];
        total = plan.split_format == nullptr ? part : round_split_(total + round_split_(part));
        rows[row].part[s] = F32{};
      }
    }
  }

  const VectorJob& job_;
  const Kernel& kernel_;
  const Operand& a_;
  const Operand& b_;
  int64_t first_row_;
  int64_t rows_;
  int64_t groups_;  // of kLanes rows
  Rounder round_split_;
  Strip* a_strips_ = nullptr;
};

inline void run_job(const VectorJob& job) {
  if (run_few_rows(job)) return;
#ifdef MOECHECK_X86
  if (run_fixed_point(job)) return;  // elsewhere a dot product of pairs costs as much as doubles do
#endif
  const std::unique_ptr<Kernel> kernel = make_kernel(job);
  if (!kernel) {
    std::ranges::fill(job.out, std::numeric_limits<float>::quiet_NaN());
    return;
  }
  const Operand a{job.a, job.plan.a, kernel->column_order()};
  const Operand b{job.b, job.plan.b, kernel->column_order()};
  const int64_t most_groups = kBytesForA / static_cast<int64_t>(sizeof(Strip) * job.chunks.size());
  const int64_t rows = rows_in_pass(job.a.rows, std::min(most_groups * kLanes, kMostRowsInPass));
  for (int64_t first = 0; first < job.a.rows; first += rows)
    Pass(job, *kernel, a, b, first, std::min(rows, job.a.rows - first)).run();
}

}  // namespace moecheck::MOECHECK_SIMD
