#include "harness/verdicts/bound/gemm_error.h"

#include <array>

#include "harness/verdicts/interval.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/core/parallel.h"

namespace moecheck {
namespace {

constexpr int64_t kRowsAtATime = 32;
constexpr float kFp32Unit = 0x1p-23F;
constexpr float kRootThird = 0.57735027F;  // the RMS of a uniform error of size up to 1

void cover_unit(const MatrixUnit& unit, const Scheme& scheme, SumModel& accumulator) {
  // A block's products of two e2m1 codes need 13 bits together.
  const bool exact = scheme.weights.element == &kE2m1 && scheme.activations.element == &kE2m1;
  if (!exact) accumulator.fraction_bits = std::min(accumulator.fraction_bits, fraction_bits(unit));
  accumulator.flushes |= unit.algorithm == UnitAlgorithm::Pairwise && scheme.dtype == &kFp16;
}

}  // namespace

SumModel sum_model(const GemmArithmetic& gemm, bool open, const Scheme& scheme, bool quantized_input,
                   std::string_view arch) {
  Scheme operands = scheme;
  if (!quantized_input) operands.activations = {scheme.dtype};
  SumModel accumulator{
      .dtype = scheme.dtype,
      .chain = open ? 0 : gemm.interval,
      .narrow_splits = gemm.narrow_splits && gemm.splits > 1 ? gemm.splits : 0,
      .dequantizes = scheme.weights.scaled() && (open || gemm.scaling == Scaling::Dequantize)};
  if (open) {
    for (const MatrixUnit* unit : units_for(operands)) {
      if (is_on_device(*unit, arch)) cover_unit(*unit, operands, accumulator);
    }
  } else {
    const MatrixUnit& unit = find_unit(gemm.unit);
    cover_unit(unit, operands, accumulator);
    const bool rescaled = gemm.scaling == Scaling::BlockRescaled;
    if (rescaled || unit.evidence == UnitEvidence::Declared) {
      accumulator.fraction_bits = fraction_bits(unit);
      accumulator.cut_every = unit.step;
      accumulator.rounds_down = rounds_down(unit);
    }
    if (rescaled) accumulator.chain = 0;
    if (rescaled || (unit.evidence == UnitEvidence::Declared &&
                     (unit.scale_group != 0 || gemm.scaling == Scaling::Dequantize)))
      return accumulator;
  }
  // No other narrow unit takes block scales, so a chain ends with its block.
  for (const Quantization& side : {operands.weights, operands.activations}) {
    if (side.blocked() && (accumulator.chain == 0 || side.block_cols < accumulator.chain)) {
      accumulator.chain = side.block_cols;
    }
  }
  return accumulator;
}

const FloatRows& WeightProducts::request(FloatRows a, View view) {
  Request& request = requests_.emplace_back(Request{.view = view, .result = {a.rows(), weights_.rows}});
  if (view == View::Square) {
    for (int64_t row = 0; row < a.rows(); ++row) request.units.push_back(row_unit(a, row));
  }
  if (!a.all_zero())
    request.a = view == View::Square || view == View::Sign ? view_of(a, view, dtype_) : std::move(a);
  return request.result;
}

void WeightProducts::run() {
  if (requests_.empty()) return;

  parallel_for(ceil_div(weights_.rows, kRowsAtATime), [&](int64_t part) {
    run_rows(part * kRowsAtATime, std::min(kRowsAtATime, weights_.rows - part * kRowsAtATime));
  });
}

void WeightProducts::run_rows(int64_t first, int64_t count) {
  std::array<FloatRows, 6> views;
  FloatRows& values = views[static_cast<size_t>(View::Value)] = {count, weights_.cols};
  for (int64_t row = 0; row < count; ++row) dequantize_row(weights_, first + row, values[row]);
  const auto viewed = [&](View view) -> const FloatRows& {
    FloatRows& rows = views.at(static_cast<size_t>(view));
    if (rows.rows() == 0) rows = view_of(values, view, dtype_);
    return rows;
  };

  std::array<float, kRowsAtATime> units{};
  for (int64_t row = 0; row < count; ++row) units[row] = row_unit(values, row);

  for (Request& request : requests_) {
    if (request.a.rows() == 0) continue;
    const FloatRows& b = viewed(request.view);
    if (request.view >= View::RoundingError && b.all_zero()) continue;
    dot_rows(request.a, b, request.result, first);
    for (size_t m = 0; m < request.units.size(); ++m) {
      float* norms = request.result.data(static_cast<int64_t>(m)) + first;
      for (int64_t n = 0; n < count; ++n) norms[n] = std::sqrt(norms[n]) * request.units[m] * units[n];
    }
  }
}

GemmError::GemmError(WeightProducts& products, const FloatRows& a, const SumModel& accumulator, bool rounds_a)
    : accumulator_(accumulator),
      length_(static_cast<float>(a.cols())),
      root_length_(std::sqrt(length_)),
      chain_share_(accumulator.chain == 0 ? 1
                                          : std::min(static_cast<float>(accumulator.chain) / length_, 1.0F)),
      root_chain_share_(std::sqrt(chain_share_)),
      narrow_unit_(std::ldexp(1.0F, -accumulator.fraction_bits)),
      dots_(products.request(a, View::Value)),
      norms_(products.request(a, View::Square)) {
  const Grid grid(*accumulator.dtype);
  // S adds, and S parts that are together as large as one of them.
  const float roundings =
      accumulator.narrow_splits == 0 ? 0 : static_cast<float>(accumulator.narrow_splits + 1);
  split_noise_ = std::sqrt(roundings) * kRootThird * grid.relative_half_step();
  split_floor_ = std::sqrt(roundings) * grid.half_step(0);
  largest_part_ = accumulator.narrow_splits == 0 ? std::numeric_limits<float>::max() : grid.largest();

  if (accumulator.narrow()) signs_ = &products.request(a, View::Sign);
  const auto add_change = [&](View view, float sign) {
    changes_.push_back({&products.request(a, view), sign});
    if (rounds_a)
      changes_.push_back({&products.request(view_of(a, view, *accumulator.dtype), View::Value), sign});
  };
  if (accumulator.dequantizes) add_change(View::RoundingError, 1);
  if (accumulator.flushes) add_change(View::Subnormal, -1);
}

// Each add loses up to one unit in the last place of the partial sum, which is about |dot| + norm at most.
// The losses cancel as far as the products' signs do.
DotError GemmError::at(int64_t row, int64_t col) const {
  const float norm = norms_.data(row)[col];
  DotError error{dot(row, col), norm};
  const float size = std::fabs(error.dot);
  const float partial = size + norm;
  float excess_of_one_sign = norm > 0 ? std::min(root_length_ * (size / norm), length_) : 0;

  // A matrix unit also cuts its result, always one way, after every few products.
  error.bias = kFp32Unit / 2 * std::max(excess_of_one_sign, length_ / 4) * partial + length_ * kUnderflow;
  error.noise = (kFp32Unit * kRootThird * root_length_ + kFp32Unit + split_noise_) * partial + split_floor_;
  if (signs_ != nullptr) {
    excess_of_one_sign = std::max(excess_of_one_sign, std::fabs(signs_->data(row)[col]));
    if (accumulator_.rounds_down) excess_of_one_sign = length_;
    const float in_chain = norm + size * root_chain_share_;
    error.noise += narrow_unit_ * kRootThird * root_length_ * root_chain_share_ * in_chain;
    error.bias += narrow_unit_ / 2 * excess_of_one_sign * root_chain_share_ * in_chain;
    if (accumulator_.cut_every > 0)
      error.bias +=
          narrow_unit_ * length_ / static_cast<float>(accumulator_.cut_every) * root_chain_share_ * in_chain;
  }
  for (const Change& change : changes_) {
    const float effect = change.sign * change.effect->data(row)[col];
    (effect < 0 ? error.below : error.above) += std::fabs(effect);
  }
  // Both operands rounded: the product of their errors.
  if (accumulator_.dequantizes) error.noise += 0x1p-18F * partial;
  if (!(size + kNoiseReach * norm < largest_part_)) error.noise = kUnbounded;
  return error;
}

}  // namespace moecheck
