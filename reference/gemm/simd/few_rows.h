// The exact GEMM for a few rows of a, where transposing b would cost more than the products. Here the lanes
// lie along a row, and b goes from memory through registers once, in address order.
#pragma once

#include "reference/gemm/simd/row_products.h"

namespace moecheck::MOECHECK_SIMD {

template <typename Products>
class FewRows {
 public:
  FewRows(const VectorJob& job, const Products& products) : products_(products), job_(job), b_(job.b) {}

  // False, with nothing written, if b's rows or scale blocks do not fit the loads.
  bool run() {
    const int64_t block = scaled() ? b_.block_cols : b_.cols;
    const bool blocks_in_load =
        Products::kKeepsLanes && block % kCodesInWord == 0 && kLoadColumns % block == 0;
    if (b_.cols % kLoadColumns != 0 || (block % kLoadColumns != 0 && !blocks_in_load)) return false;
    block_of_lane_ =
        for_each_lane<U32>([&](int64_t lane) { return static_cast<uint32_t>(lane * kCodesInWord / block); });
    const int64_t run_columns = std::max(std::gcd(std::gcd(block, b_.cols), kLongestRun), kLoadColumns);
    loads_in_run_ = run_columns / kLoadColumns;
    for (int64_t k = 0; k < b_.cols; k += run_columns) block_of_run_.push_back(k / block);
    // The factor of two is for the norms' own errors.
    relative_error_ =
        static_cast<double>(std::ssize(block_of_run_) + loads_in_run_ * kCodesInWord + 8) * 0x1p-52;
    read_a();
    constexpr int64_t kRowsInTask = 128;
    parallel_for(ceil_div(b_.rows, kRowsInTask), [&](int64_t task) {
      run_rows(task * kRowsInTask, std::min((task + 1) * kRowsInTask, b_.rows));
    });
    return true;
  }

 private:
  using Left = typename Products::Left;
  static constexpr int kCodesInWord = Products::kCodesInWord;
  static constexpr int64_t kLoadColumns = int64_t{kLanes} * kCodesInWord;
  static constexpr int64_t kLongestRun = 128;  // of columns that are summed before they are scaled
  static constexpr int64_t kBytesAhead = 4096;

  struct LeftRow {
    std::vector<Left> loads;
    double norm = 0;
    double scale = 1;
  };
  struct RightRow {
    int64_t index = 0;
    const std::byte* codes = nullptr;
    const std::byte* upcoming = nullptr;
    int64_t scales_end = 0;     // the first row that has other scales
    std::vector<float> scales;  // with room for a vector's load at the last
    float largest_scale = 1;
  };

  bool scaled() const { return job_.plan.b.block_scales != BlockScales::Absent; }

  void read_a() {
    left_.resize(job_.a.rows);
    for (int64_t m = 0; m < job_.a.rows; ++m) {
      const ScalarRow row = read_row(job_.a, job_.plan.a, m);
      left_[m].loads.resize(b_.cols / kLoadColumns);
      double energy = 0;
      for (size_t k = 0; k < row.values.size(); ++k) {
        Products::put(k % kLoadColumns, row.values[k], row.block_scales[k], left_[m].loads[k / kLoadColumns]);
        const double value = double{row.values[k]} * row.block_scales[k];
        energy += value * value;
      }
      left_[m].norm = std::sqrt(energy);
      left_[m].scale = row.row_scale;
    }
  }

  [[gnu::always_inline]] void open(int64_t index, RightRow& row) const {
    row.index = std::min(index, b_.rows - 1);
    row.codes = b_codes_ + row.index * stride_;
    row.upcoming = b_codes_ + std::min(index + rows_ahead_, b_.rows - 1) * stride_;
    if (scaled() && row.index >= row.scales_end) read_scales(row);
  }

  void read_scales(RightRow& row) const {
    const int64_t block_row = b_.block_rows == 1 ? row.index : row.index / b_.block_rows;
    row.scales_end = (block_row + 1) * b_.block_rows;
    const std::byte* codes = b_scales_ + block_row * blocks_ * b_.scale_format->bits / 8;
    row.scales.resize(blocks_ + kLanes);
    int64_t done = 0;
    for (; b_.scale_format == &kE8m0 && done + kLanes <= blocks_; done += kLanes) {
      const F32 scales = E8m0Codes{}(load_bytes(codes + done) << 24);
      std::memcpy(&row.scales[done], &scales, sizeof scales);
    }
    if (done < blocks_)
      decode_run(*b_.scale_format, codes + done, std::span(row.scales).subspan(done, blocks_ - done));
    U32 largest{};
    for (int64_t first = 0; first < blocks_; first += kLanes)
      largest = max(largest, as<U32>(magnitude(load<F32>(&row.scales[first]))));
    row.largest_scale = std::bit_cast<float>(fold_lanes(largest, [](auto x, auto y) { return max(x, y); }));
  }

  void run_rows(int64_t begin, int64_t end) const {
    RightRow right[2];
    for (int64_t n = begin; n < end; n += 2) {
      open(n, right[0]);
      open(n + 1, right[1]);
      int64_t m = 0;
      for (; m + 2 <= job_.a.rows; m += 2) run_tile<2>(m, right);
      if (m < job_.a.rows) run_tile<1>(m, right);
    }
  }

  template <int Rows>
  void run_tile(int64_t m, const RightRow (&right)[2]) const {
    const Left* left[Rows];
    MOECHECK_UNROLL
    for (int i = 0; i < Rows; ++i) left[i] = left_[m + i].loads.data();
    F64 sums[2][Rows] = {};
    F32 squares[2] = {};
    size_t offset = 0;
    for (const int64_t block : block_of_run_) {
      F64 parts[2][Rows][2] = {};
      int64_t loads = loads_in_run_;
      do {
        MOECHECK_UNROLL
        for (int n = 0; n < 2; ++n) {
          __builtin_prefetch(right[n].upcoming + offset);
          products_.add(in_register(load<U32>(right[n].codes + offset)), left, parts[n], squares[n]);
        }
        offset += sizeof(U32);
        MOECHECK_UNROLL
        for (const Left*& next : left) ++next;
      } while (--loads > 0);
      MOECHECK_UNROLL
      for (int n = 0; n < 2; ++n) add_parts(parts[n], right[n], block, sums[n]);
    }
    MOECHECK_UNROLL
    for (int n = 0; n < 2; ++n) {
      const double norm = norm_of(squares[n]) * right[n].largest_scale;
      MOECHECK_UNROLL
      for (int i = 0; i < Rows; ++i) settle(m + i, right[n].index, sums[n][i], norm);
    }
  }

  template <int Rows>
  [[gnu::always_inline]] void add_parts(const F64 (&parts)[Rows][2], const RightRow& right, int64_t block,
                                        F64 (&sums)[Rows]) const {
    if (right.scales.empty()) {
      MOECHECK_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i] += parts[i][0] + parts[i][1];
      return;
    }
    const F32 scales = pick_lanes(load<F32>(&right.scales[block]), block_of_lane_);
    MOECHECK_UNROLL
    for (int i = 0; i < Rows; ++i)
      sums[i] +=
          multiply_add(parts[i][0], widen(half_of(scales, 0)), parts[i][1] * widen(half_of(scales, 1)));
  }

  // The constant stands for squares that underflowed.
  [[gnu::always_inline]] double norm_of(F32 squares) const {
    if constexpr (!Products::kMeasured) return largest_norm_;
    return std::sqrt(fold_lanes(squares, [](auto x, auto y) { return x + y; }) +
                     static_cast<double>(b_.cols) * 0x1p-140);
  }

  [[gnu::always_inline]] void settle(int64_t m, int64_t n, F64 sums, double right_norm) const {
    const double scale = left_[m].scale * (b_.row_scale.empty() ? 1 : b_.row_scale[n]);
    const double sum = fold_lanes(sums, [](auto x, auto y) { return x + y; }) * scale;
    // This bounds the error by the Cauchy-Schwarz inequality.
    const double error = left_[m].norm * right_norm * std::fabs(scale) * relative_error_;
    const auto low = static_cast<float>(sum - error);
    const bool decided = low == static_cast<float>(sum + error) && low != 0;
    job_.out[m * b_.rows + n] = decided ? low : std::numeric_limits<float>::quiet_NaN();
  }

  alignas(64) U32 block_of_lane_;  // counted from the load's first
  Products products_;
  const VectorJob& job_;
  const Matrix& b_;
  const std::byte* b_codes_ = b_.codes.bytes().data();
  const std::byte* b_scales_ = scaled() ? b_.block_scale.bytes().data() : nullptr;
  int64_t stride_ = stored_bytes(*b_.format, b_.cols);
  int64_t rows_ahead_ = round_up(ceil_div(kBytesAhead, stride_), 2) + 2;
  int64_t blocks_ = scaled() ? ceil_div(b_.cols, b_.block_cols) : 0;
  // Doubled under the root, as int4 reaches -8.
  double largest_norm_ = std::sqrt(2 * static_cast<double>(b_.cols)) * max_value(*b_.format);
  int64_t loads_in_run_ = 1;
  double relative_error_ = 0;
  std::vector<int64_t> block_of_run_;
  std::vector<LeftRow> left_;
};

inline bool multiply_few_rows(const VectorJob& job) {
#ifdef MOECHECK_X86
  static const E4m3Products e4m3;
  static const E2m1Products e2m1;
  if (job.b.format == &kE4m3 && FewRows(job, e4m3).run()) return true;
  if (job.a.format == &kE2m1 && job.b.format == &kE2m1 && job.a.block_cols % E2m1Products::kCodesInWord == 0)
    return FewRows(job, e2m1).run();
#endif
  return with_codes(*job.b.format, [&]<int Bits, typename Codes>(const Codes& codes) {
    return FewRows(job, FloatProducts<Bits, Codes>(codes)).run();
  });
}

// Whether it has done the job. It cannot tell an exact tie or zero from a near one, so it gives up on data
// that has many.
inline bool run_few_rows(const VectorJob& job) {
  constexpr int64_t kMostRows = 4;
  constexpr int64_t kLeastOutputsPerUndecided = 64;
  if (job.plan.scaling != Scaling::Exact || job.a.rows > kMostRows || job.b.zero) return false;
  if (!multiply_few_rows(job)) return false;
  const auto undecided = std::ranges::count_if(job.out, [](float value) { return std::isnan(value); });
  return undecided * kLeastOutputsPerUndecided <= std::ssize(job.out);
}

}  // namespace moecheck::MOECHECK_SIMD
