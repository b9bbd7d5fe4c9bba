// The exact GEMM for a few rows of a, where transposing b would cost more than the products. Here the lanes
// lie along a row, and b goes from memory through registers once, in address order.
#pragma once

#include "reference/gemm/simd/decode.h"

namespace moecheck::MOECHECK_SIMD {

// One load of b holds kLanes words of consecutive codes. Its j-th vector is the j-th code of each word.
template <int Bits, typename Codes>
class FewRows {
 public:
  FewRows(const VectorJob& job, const Codes& codes) : job_(job), b_(job.b), codes_(codes) {}

  // False, with nothing written, if b's rows or scale blocks do not fit the loads.
  bool run() {
    const int64_t block = scaled() ? b_.block_cols : kLoadColumns;
    const bool blocks_fit =
        block % kCodesInWord == 0 && (block % kLoadColumns == 0 || kLoadColumns % block == 0);
    if (b_.cols % kLoadColumns != 0 || !blocks_fit) return false;
    block_of_lane_ =
        for_each_lane<U32>([&](int64_t lane) { return static_cast<uint32_t>(lane * kCodesInWord / block); });
    for (int64_t k = 0; k < b_.cols; k += kLoadColumns) block_of_load_.push_back(k / block);
    read_a();
    constexpr int64_t kRowsInTask = 128;
    parallel_for(ceil_div(b_.rows, kRowsInTask), [&](int64_t task) {
      run_rows(task * kRowsInTask, std::min((task + 1) * kRowsInTask, b_.rows));
    });
    return true;
  }

 private:
  static constexpr int kCodesInWord = 32 / Bits;
  static constexpr int64_t kLoadColumns = int64_t{kLanes} * kCodesInWord;

  // Four bits span so little that their largest value bounds a norm well enough.
  static constexpr bool kMeasured = Bits > 4;

  struct alignas(64) LeftLoad {
    F64 values[kCodesInWord][2];  // with their block scales
  };
  struct LeftRow {
    std::vector<LeftLoad> loads;
    double norm = 0;
    double scale = 1;
  };
  struct RightRow {
    int64_t index = 0;
    const std::byte* codes = nullptr;
    const std::byte* upcoming = nullptr;
    int64_t block_row = -1;
    std::vector<float> scales;  // with room for a vector's load at the last
    float largest_scale = 1;
  };

  bool scaled() const { return job_.plan.b.block_scales != BlockScales::Absent; }

  void read_a() {
    left_.resize(job_.a.rows);
    for (int64_t m = 0; m < job_.a.rows; ++m) {
      const ScalarRow row = read_row(job_.a, job_.plan.a, m);
      left_[m].loads.resize(block_of_load_.size());
      double energy = 0;
      for (size_t k = 0; k < row.values.size(); ++k) {
        const double value = static_cast<double>(row.values[k]) * row.block_scales[k];
        const size_t lane = k % kLoadColumns / kCodesInWord;
        left_[m].loads[k / kLoadColumns].values[k % kCodesInWord][lane / (kLanes / 2)][lane % (kLanes / 2)] =
            value;
        energy += value * value;
      }
      left_[m].norm = std::sqrt(energy);
      left_[m].scale = row.row_scale;
    }
  }

  void open(int64_t index, RightRow& row) const {
    constexpr int64_t kRowsAhead = 4;
    const int64_t stride = b_.cols * Bits / 8;
    row.index = std::min(index, b_.rows - 1);
    row.codes = b_codes_ + row.index * stride;
    row.upcoming = b_codes_ + std::min(index + kRowsAhead, b_.rows - 1) * stride;
    if (!scaled() || row.block_row == row.index / b_.block_rows) return;
    row.block_row = row.index / b_.block_rows;
    const size_t blocks = ceil_div(b_.cols, b_.block_cols);
    const size_t bytes = blocks * b_.scale_format->bits / 8;
    row.scales.resize(blocks + kLanes);
    decode_run(*b_.scale_format, &b_.block_scale.bytes()[row.block_row * bytes],
               std::span(row.scales).first(blocks));
    U32 largest{};
    for (size_t first = 0; first < blocks; first += kLanes)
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
    const Codes codes = codes_;
    F64 sums[2][Rows] = {};
    F32 squares[2] = {};
    for (size_t at = 0; at < block_of_load_.size(); ++at) {
      MOECHECK_UNROLL
      for (int n = 0; n < 2; ++n) {
        __builtin_prefetch(right[n].upcoming + at * sizeof(U32));
        const U32 words = in_register(load<U32>(right[n].codes + at * sizeof(U32)));
        F64 parts[Rows][2];
        F32 energy = kMeasured ? F32{} : splat(largest_square_ * kCodesInWord);
        MOECHECK_UNROLL
        for (int j = 0; j < kCodesInWord; ++j) {
          const F32 value = codes(words << (32 - Bits - j * Bits));
          const F64 wide[2] = {widen(half_of(value, 0)), widen(half_of(value, 1))};
          if constexpr (kMeasured) energy = multiply_add(value, value, energy);
          MOECHECK_UNROLL
          for (int i = 0; i < 2 * Rows; ++i) {
            const F64 left = left_[m + i / 2].loads[at].values[j][i % 2];
            F64& part = parts[i / 2][i % 2];
            part = j == 0 ? left * wide[i % 2] : multiply_add(left, wide[i % 2], part);
          }
        }
        squares[n] += energy;
        add_parts(parts, right[n], at, sums[n]);
      }
    }
    MOECHECK_UNROLL
    for (int n = 0; n < 2; ++n) {
      MOECHECK_UNROLL
      for (int i = 0; i < Rows; ++i) settle(m + i, right[n], sums[n][i], squares[n]);
    }
  }

  template <int Rows>
  [[gnu::always_inline]] void add_parts(const F64 (&parts)[Rows][2], const RightRow& right, size_t at,
                                        F64 (&sums)[Rows]) const {
    if (right.scales.empty()) {
      MOECHECK_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i] += parts[i][0] + parts[i][1];
      return;
    }
    const F32 scales = pick_lanes(load<F32>(&right.scales[block_of_load_[at]]), block_of_lane_);
    MOECHECK_UNROLL
    for (int i = 0; i < Rows; ++i)
      sums[i] +=
          multiply_add(parts[i][0], widen(half_of(scales, 0)), parts[i][1] * widen(half_of(scales, 1)));
  }

  [[gnu::always_inline]] void settle(int64_t m, const RightRow& right, F64 sums, F32 squares) const {
    const auto plus = [](auto x, auto y) { return x + y; };
    const double scale = left_[m].scale * (b_.row_scale.empty() ? 1 : b_.row_scale[right.index]);
    const double sum = fold_lanes(sums, plus) * scale;
    // By Cauchy and Schwarz. The constant stands for squares that underflowed, and the factor of two in the
    // error for the norms' own errors.
    const double energy = fold_lanes(squares, plus) + static_cast<double>(b_.cols) * 0x1p-140;
    const double bound = left_[m].norm * std::sqrt(energy) * right.largest_scale * std::fabs(scale);
    const double error = bound * static_cast<double>(block_of_load_.size() + kCodesInWord + 8) * 0x1p-52;
    const auto low = static_cast<float>(sum - error);
    const bool decided = low == static_cast<float>(sum + error) && low != 0;
    job_.out[m * b_.rows + right.index] = decided ? low : std::numeric_limits<float>::quiet_NaN();
  }

  alignas(64) U32 block_of_lane_;  // counted from the load's first
  const VectorJob& job_;
  const Matrix& b_;
  const std::byte* b_codes_ = b_.codes.bytes().data();
  Codes codes_;
  // Doubled, as int4 reaches -8.
  float largest_square_ = kMeasured ? 0 : 2 * max_value(*b_.format) * max_value(*b_.format);
  std::vector<int64_t> block_of_load_;
  std::vector<LeftRow> left_;
};

// Whether it has done the job. It cannot tell an exact tie or zero from a near one, so it gives up on data
// that has many.
inline bool run_few_rows(const VectorJob& job) {
  constexpr int64_t kMostRows = 4;
  constexpr int64_t kLeastOutputsPerUndecided = 64;
  if (job.plan.scaling != Scaling::Exact || job.a.rows > kMostRows || job.b.zero) return false;
  const bool ran = with_codes(*job.b.format, [&]<int Bits, typename Codes>(const Codes& codes) {
    return FewRows<Bits, Codes>(job, codes).run();
  });
  if (!ran) return false;
  const auto undecided = std::ranges::count_if(job.out, [](float value) { return std::isnan(value); });
  return undecided * kLeastOutputsPerUndecided <= std::ssize(job.out);
}

}  // namespace moecheck::MOECHECK_SIMD
