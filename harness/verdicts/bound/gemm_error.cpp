#include "harness/verdicts/bound/gemm_error.h"

#include "harness/verdicts/legal/profiles.h"

namespace moecheck {
namespace {

constexpr float kFp32Unit = 0x1p-23F;
constexpr float kRootThird = 0.57735027F;  // the RMS of a uniform error of size up to 1

void cover_unit(const MatrixUnit& unit, const Scheme& scheme, SumModel& accumulator) {
  // A block's products of two e2m1 codes need 13 bits together.
  const bool exact = scheme.weights.element == &kE2m1 && scheme.activations.element == &kE2m1;
  if (!exact) accumulator.fraction_bits = std::min(accumulator.fraction_bits, fraction_bits(unit));
  accumulator.flushes |= unit.algorithm == UnitAlgorithm::Pairwise && scheme.dtype == &kFp16;
}

float excess_of_one_sign(float length, float size, float norm) {
  const float excess = lesser(std::sqrt(length) * (size / norm), length);
  return norm > 0 ? excess : 0;
}

// Each add loses up to one unit in the last place of the partial sum, which is about |dot| + norm at most.
// The losses cancel as far as the products' signs do.
MOECHECK_INTERVAL_LOOP
void set_fp32_errors(const SumModel& accumulator, float length, DotErrors& errors) {
  const Grid grid(*accumulator.dtype);
  // S adds, and S parts that are together as large as one of them.
  const float roundings =
      accumulator.narrow_splits == 0 ? 0 : static_cast<float>(accumulator.narrow_splits + 1);
  const float split_noise = std::sqrt(roundings) * kRootThird * grid.relative_half_step();
  const float split_floor = std::sqrt(roundings) * grid.half_step(0);
  for (size_t col = 0; col < errors.dot.size(); ++col) {
    const float size = std::fabs(errors.dot[col]);
    const float partial = size + errors.norm[col];
    const float excess = excess_of_one_sign(length, size, errors.norm[col]);
    // A matrix unit also cuts its result, always one way, after every few products.
    errors.bias[col] = kFp32Unit / 2 * greater(excess, length / 4) * partial + length * kUnderflow;
    errors.noise[col] =
        (kFp32Unit * kRootThird * std::sqrt(length) + kFp32Unit + split_noise) * partial + split_floor;
  }
}

MOECHECK_INTERVAL_LOOP
void add_narrow_errors(const SumModel& accumulator, float length, const float* __restrict signs,
                       DotErrors& errors) {
  const float chain_share =  // of all products
      accumulator.chain == 0 ? 1 : std::min(static_cast<float>(accumulator.chain) / length, 1.0F);
  const float root_share = std::sqrt(chain_share);
  const float unit = std::ldexp(1.0F, -accumulator.fraction_bits);
  const float least_excess = accumulator.rounds_down ? length : 0;
  const float cuts =
      accumulator.cut_every > 0 ? unit * length / static_cast<float>(accumulator.cut_every) : 0;
  for (size_t col = 0; col < errors.dot.size(); ++col) {
    const float size = std::fabs(errors.dot[col]);
    const float excess = greater(
        greater(excess_of_one_sign(length, size, errors.norm[col]), std::fabs(signs[col])), least_excess);
    const float in_chain = errors.norm[col] + size * root_share;
    errors.noise[col] += unit * kRootThird * std::sqrt(length) * root_share * in_chain;
    errors.bias[col] =
        errors.bias[col] + unit / 2 * excess * root_share * in_chain + cuts * root_share * in_chain;
  }
}

MOECHECK_INTERVAL_LOOP
void add_change(const float* __restrict effects, float sign, DotErrors& errors) {
  MOECHECK_INDEPENDENT_ITERATIONS
  for (size_t col = 0; col < errors.dot.size(); ++col) {
    const float effect = sign * effects[col];  // a NaN goes to both sides
    errors.below[col] += greater(-effect, 0.0F);
    errors.above[col] += greater(effect, 0.0F);
  }
}

MOECHECK_INTERVAL_LOOP
void finish_noise(const SumModel& accumulator, DotErrors& errors) {
  const float largest_part =
      accumulator.narrow_splits == 0 ? std::numeric_limits<float>::max() : max_value(*accumulator.dtype);
  // Both operands rounded: the product of their errors.
  const float second_order = accumulator.dequantizes ? 0x1p-18F : 0;
  for (size_t col = 0; col < errors.dot.size(); ++col) {
    const float size = std::fabs(errors.dot[col]);
    const float noise = errors.noise[col] + second_order * (size + errors.norm[col]);
    errors.noise[col] = size + kNoiseReach * errors.norm[col] < largest_part ? noise : kUnbounded;
  }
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

GemmError::GemmError(WeightProducts& products, const FloatRows& a, const SumModel& accumulator, bool rounds_a)
    : accumulator_(accumulator),
      length_(a.cols()),
      dots_(products.request(a, View::Value)),
      norms_(products.request(a, View::Square)) {
  if (accumulator.narrow()) signs_ = &products.request(a, View::Sign);
  const auto request_change = [&](View view, float sign) {
    changes_.push_back({&products.request(a, view), sign});
    if (rounds_a)
      changes_.push_back({&products.request(view_of(a, view, *accumulator.dtype), View::Value), sign});
  };
  if (accumulator.dequantizes) request_change(View::RoundingError, 1);
  if (accumulator.flushes) request_change(View::Subnormal, -1);
}

DotErrors GemmError::operator[](int64_t row) const {
  DotErrors errors(dots_.cols());
  std::ranges::copy(dots_[row], errors.dot.begin());
  std::ranges::copy(norms_[row], errors.norm.begin());
  const auto length = static_cast<float>(length_);
  set_fp32_errors(accumulator_, length, errors);
  if (signs_ != nullptr) add_narrow_errors(accumulator_, length, signs_->data(row), errors);
  for (const Change& change : changes_) add_change(change.effect->data(row), change.sign, errors);
  finish_noise(accumulator_, errors);
  return errors;
}

}  // namespace moecheck
