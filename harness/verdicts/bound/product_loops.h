// The vector loops of WeightProducts. Each lane holds one row of the weights, and so one column of the
// results.
#pragma once

#include "reference/gemm/simd/strip.h"

namespace moecheck::MOECHECK_SIMD {

// All products with some rows of the weights.
class ProductPanel {
 public:
  static constexpr int kStrips = 8;
  static constexpr int64_t kWidth = int64_t{kStrips} * kLanes;

  void run(const ProductJob& job, const Operand& weights, int64_t first) {
    job_ = &job;
    first_ = first;
    width_ = std::min(kWidth, job.weights.rows - first);
    totals_.resize(job.products.size());
    for (size_t i = 0; i < totals_.size(); ++i) totals_[i].assign(job.products[i].result.rows(), {});
    for (int s = 0; s < kStrips; ++s) {
      readers_[s].open(weights, first + int64_t{s} * kLanes);
      units_[s] = splat(std::numeric_limits<float>::min());
    }
    const int64_t cols = job.weights.cols;
    int64_t helpings = kStrips;
    for (const ViewProduct& product : job.products) helpings += product.a.rows() / kTileRows;
    Prefetcher next(job.weights.codes, first + kWidth, first + 2 * kWidth,
                    ceil_div(cols, kChunkLength) * helpings);
    for (begin_ = 0; begin_ < cols; begin_ += kChunkLength) {
      length_ = static_cast<int>(std::min<int64_t>(kChunkLength, cols - begin_));
      read_chunk(next);
      for (const View view : kViews) add_products(view, next);
      if (begin_ + length_ == cols || (begin_ + length_) % kColumnsInPass == 0) add_draws();
    }
    for (size_t i = 0; i < totals_.size(); ++i) store(totals_[i], job.products[i]);
  }

 private:
  static constexpr int64_t kLineFloats = 16;
  static constexpr int kTileStrips = 4;
  static constexpr int kTileRows = kLanes == 16 ? 6 : 3;
  static constexpr std::array kViews{View::Value,     View::Square,        View::Sign,
                                     View::Magnitude, View::RoundingError, View::Subnormal};

  struct alignas(64) Columns {
    F32 strips[kStrips];
  };
  using Totals = std::vector<Columns>;

  Columns* chunk_values() { return &values_[job_->draws.empty() ? 0 : begin_ % kColumnsInPass]; }

  // Decodes the next chunk to the values that dequantize_row() would give.
  void read_chunk(Prefetcher& next) {
    Columns* values = chunk_values();
    const int padded = static_cast<int>(round_up(length_, kScaleLength));
    U32 largest_of_all{};
    for (int s = 0; s < kStrips; ++s) {
      readers_[s].read({begin_, length_, padded}, strip_);
      next.advance();
      U32 largest{};
      for (int first = 0; first < padded; first += kScaleLength) {
        const F32 scale = strip_.block_scales[first / kScaleLength] * strip_.row_scale;
        MOECHECK_UNROLL
        for (int k = 0; k < kScaleLength; ++k) {
          const F32 value = strip_.values[first + k] * scale;
          values[first + k].strips[s] = value;
          largest = max(largest, as<U32>(magnitude(value)));
        }
      }
      raise_unit(s, as<F32>(min(largest & kExponentBits, splat(bits_of_power(kBias)))));
      largest_of_all = max(largest_of_all, largest);
    }
    finite_ = fold_lanes(largest_of_all, [](auto x, auto y) { return max(x, y); }) < kExponentBits;
  }

  // Squares are taken in units of the largest power of two that the row has shown so far.
  void raise_unit(int s, F32 least) {
    if (!any(least > units_[s])) return;
    const F32 unit = max(least, units_[s]);
    const F32 ratio = units_[s] / unit;
    units_[s] = unit;
    for (size_t i = 0; i < totals_.size(); ++i) {
      if (job_->products[i].view != View::Square || begin_ == 0) continue;
      for (Columns& total : totals_[i]) total.strips[s] = total.strips[s] * ratio * ratio;
    }
  }

  // Null if it is all zeros.
  template <typename Function>
  const Columns* mapped(Function function) {
    const Columns* values = chunk_values();
    U32 any_bits{};
    for (int k = 0; k < length_; ++k) {
      MOECHECK_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        const F32 value = function(values[k].strips[s], s);
        viewed_[k].strips[s] = value;
        any_bits |= as<U32>(value);
      }
    }
    return any(any_bits != 0) ? viewed_.data() : nullptr;
  }

  const Columns* chunk_view(View view) {
    switch (view) {
      case View::Value:
        break;
      case View::Square: {
        Columns factors;
        for (int s = 0; s < kStrips; ++s) factors.strips[s] = 1.0F / units_[s];
        return mapped([&](F32 v, int s) { return (v * factors.strips[s]) * (v * factors.strips[s]); });
      }
      case View::Sign:
        return mapped([&](F32 v, int) { return v == 0 ? F32{} : with_sign(splat(1.0F), as<U32>(v)); });
      case View::Magnitude:
        return mapped([&](F32 v, int) { return magnitude(v); });
      case View::RoundingError:
        if (&job_->dtype == &kBf16) return mapped([&](F32 v, int) { return nearest_bf16(v) - v; });
        return mapped([round = Rounder(job_->dtype)](F32 v, int) { return round(v) - v; });
      case View::Subnormal:
        return mapped(
            [least = least_normal(job_->dtype)](F32 v, int) { return magnitude(v) < least ? v : F32{}; });
    }
    return chunk_values();
  }

  // `x` must not be a NaN.
  static F32 nearest_bf16(F32 x) {
    return as<F32>((as<U32>(x) + 0x7FFF + ((as<U32>(x) >> 16) & 1)) & 0xFFFF0000);
  }

  void add_products(View view, Prefetcher& next) {
    const Columns* b = nullptr;
    for (size_t i = 0; i < totals_.size(); ++i) {
      const ViewProduct& product = job_->products[i];
      if (product.view != view || product.a.rows() == 0) continue;
      if (b == nullptr) b = chunk_view(view);
      if (b == nullptr) return;
      run_tiles<kTileRows>(product, 0, b, totals_[i], next);
    }
  }

  template <int Rows>
  void run_tiles(const ViewProduct& product, int64_t row, const Columns* b, Totals& totals,
                 Prefetcher& next) const {
    const NonzeroColumns* nonzero = &product.nonzero[begin_ / kChunkLength * product.a.rows()];
    for (; row + Rows <= product.a.rows(); row += Rows) {
      next.advance();
      // A zero times an infinity or a NaN must still show.
      int first = finite_ ? kChunkLength : 0;
      int end = finite_ ? 0 : length_;
      for (int i = 0; i < Rows; ++i) {
        first = std::min<int>(first, nonzero[row + i].first);
        end = std::max<int>(end, nonzero[row + i].end);
      }
      for (int strip = 0; strip < kStrips && int64_t{strip} * kLanes < width_ && first < end;
           strip += kTileStrips)
        run_tile<Rows>(product, row, b, strip, first, end, totals);
    }
    if constexpr (Rows > 1) run_tiles<Rows == 3 ? 2 : Rows / 2>(product, row, b, totals, next);
  }

  template <int Rows>
  void run_tile(const ViewProduct& product, int64_t row, const Columns* b, int strip, int first, int end,
                Totals& totals) const {
    const int64_t stride = product.a.stride();
    const float* a = product.a.data(row) + begin_;
    if (row + int64_t{2} * Rows <= product.a.rows()) {
      const float* next = a + Rows * stride + strip / kTileStrips * (2 * kLineFloats);
      MOECHECK_UNROLL
      for (int i = 0; i < 2 * Rows; ++i) __builtin_prefetch(next + i / 2 * stride + i % 2 * kLineFloats);
    }
    F32 sums[Rows][kTileStrips] = {};
    MOECHECK_PRAGMA(GCC unroll 2)
    for (int64_t k = first; k < end; ++k) {
      F32 left[Rows];
      MOECHECK_UNROLL
      for (int i = 0; i < Rows; ++i) left[i] = splat(a[i * stride + k]);
      MOECHECK_UNROLL
      for (int s = 0; s < kTileStrips; ++s) {
        const F32 right = in_register(b[k].strips[strip + s]);
        MOECHECK_UNROLL
        for (int i = 0; i < Rows; ++i) sums[i][s] = fma(left[i], right, sums[i][s]);
      }
    }
    Columns* rows = totals.data();
    const bool signs = product.view == View::Sign;
    MOECHECK_UNROLL
    for (int i = 0; i < Rows; ++i) {
      MOECHECK_UNROLL
      for (int s = 0; s < kTileStrips; ++s) {
        if (signs) {
          add_digits(sums[i][s], (row + i) * kSignsInFloat, strip + s, totals);
        } else {
          rows[row + i].strips[strip + s] += sums[i][s];
        }
      }
    }
  }

  [[gnu::always_inline]] static void add_digits(F32 packed, size_t first_row, int strip, Totals& totals) {
    constexpr float kAligner = 0x1.8p23F;  // adding it rounds to an integer
    for (size_t row = first_row; row < std::min(first_row + kSignsInFloat, totals.size()); ++row) {
      const F32 rest = multiply_add(packed, splat(1 / kSignBase), splat(kAligner)) - kAligner;
      totals[row].strips[strip] += multiply_add(rest, splat(-kSignBase), packed);
      packed = rest;
    }
  }

  void add_draws() const {
    for (DrawProduct& product : job_->draws) {
      for (const DrawPass& pass : product.passes[begin_ / kColumnsInPass]) add_draws(pass, product);
    }
  }

  void add_draws(const DrawPass& pass, DrawProduct& product) const {
    for (int draw = pass.first_draw; draw < std::min(pass.first_draw + kDrawsInPass, product.draw_count);
         ++draw) {
      const float* results = product.draws.data(pass.row * product.draw_count + draw) + first_;
      for (int64_t n = 0; n < width_; n += kLineFloats) __builtin_prefetch(results + n);
    }
    F32 sums[kStrips] = {};
    Columns noted[kDrawsInPass] = {};
    for (const DrawStep& step : pass.steps) {
      MOECHECK_UNROLL
      for (int i = 0; i < DrawStep::kErrors; ++i) {
        const Columns& weights = values_[step.columns[i]];
        MOECHECK_UNROLL
        for (int s = 0; s < kStrips; ++s) sums[s] = fma(splat(step.sizes[i]), weights.strips[s], sums[s]);
      }
      const F32 sign = splat(static_cast<float>(step.sign));
      Columns& note = noted[step.draw];
      MOECHECK_UNROLL
      for (int s = 0; s < kStrips; ++s) note.strips[s] = fma(sign, sums[s], note.strips[s]);
    }
    Columns sum;
    MOECHECK_UNROLL
    for (int s = 0; s < kStrips; ++s) sum.strips[s] = sums[s];
    if (pass.first_draw == 0) add_to(sum, product.sums.data(pass.row));
    for (int draw = 0; draw < std::min(kDrawsInPass, product.draw_count - pass.first_draw); ++draw) {
      for (int s = 0; s < kStrips; ++s) {
        F32& value = noted[draw].strips[s];
        value = fma(value, splat(2.0F), sum.strips[s] * static_cast<float>(sign_at(kSignPatterns - 1, draw)));
      }
      add_to(noted[draw], product.draws.data(pass.row * product.draw_count + pass.first_draw + draw));
    }
  }

  void add_to(const Columns& values, float* __restrict row) const {
    const float* lanes = lanes_from(values.strips[0], 0);
    if (begin_ < kColumnsInPass && width_ == kWidth) {
      std::memcpy(row + first_, lanes, sizeof values);
    } else {
      for (int64_t n = 0; n < width_; ++n) row[first_ + n] += lanes[n];
    }
  }

  void store(const Totals& totals, ViewProduct& product) const {
    const float* units = lanes_from(units_[0], 0);
    for (int64_t row = 0; row < product.result.rows() && product.a.rows() > 0; ++row) {
      const float* lanes = lanes_from(totals[row].strips[0], 0);
      float* __restrict result = product.result.data(row) + first_;
      if (product.view == View::Square) {
        const float unit = product.units[row];
        for (int64_t n = 0; n < width_; ++n) result[n] = __builtin_sqrtf(lanes[n]) * unit * units[n];
      } else {
        std::memcpy(result, lanes, width_ * sizeof(float));
      }
    }
  }

  Strip strip_;
  std::array<Columns, kColumnsInPass> values_;
  std::array<Columns, kChunkLength> viewed_;
  F32 units_[kStrips];
  std::array<StripReader, kStrips> readers_;
  std::vector<Totals> totals_;  // of each product
  const ProductJob* job_ = nullptr;
  int64_t first_ = 0;  // row of the weights
  int64_t width_ = 0;
  int64_t begin_ = 0;  // of the chunk
  int length_ = 0;
  bool finite_ = true;  // the chunk's weights
};

inline void run_panels(const ProductJob& job) {
  const OperandPlan plan{job.weights.format,
                         job.weights.block_scale ? BlockScales::PerPiece : BlockScales::Absent};
  const Operand weights{job.weights, plan, plain_order()};
  parallel_for(ceil_div(job.weights.rows, ProductPanel::kWidth), [&](int64_t index) {
    thread_local const auto panel = std::make_unique<ProductPanel>();
    panel->run(job, weights, index * ProductPanel::kWidth);
  });
}

}  // namespace moecheck::MOECHECK_SIMD
