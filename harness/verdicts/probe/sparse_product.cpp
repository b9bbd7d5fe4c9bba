#include "harness/verdicts/probe/sparse_product.h"

#include <algorithm>

#include "reference/formats/convert.h"

namespace moecheck {
namespace {

constexpr size_t kMostTerms = 4;

// A loader may round a scale to the dtype, and a kernel the dequantized weight.
LegalValues weight_values(float weight, std::span<const float> scales, const Grid& dtype) {
  LegalValues values(weight);
  for (const float scale : scales) {
    if (dtype.round(scale) != scale) values.add(values * LegalValues(dtype.round(scale) / scale));
  }
  if (!std::ranges::all_of(scales, [](float scale) { return is_power_of_two(std::fabs(scale)); }))
    values = values.map([](ValueRange range) { return range.blurred(); });
  return values.maybe_rounded(dtype);
}

// The number of 8 bits that all the values are within a blur of, if there is one.
std::optional<float> short_number(const LegalValues& values) {
  static const Grid eight_bits(kBf16);
  const ValueRange hull = values.hull();
  const float number = eight_bits.nearest(hull.low);
  const ValueRange reach = ValueRange{number, number}.widened(16 * kFewUlps * std::fabs(number));
  return reach.low <= hull.low && hull.high <= reach.high ? std::optional(number) : std::nullopt;
}

}  // namespace

std::optional<SparseProduct> SparseProduct::of(const Matrix& weights, std::span<const float> bias,
                                               const Format& dtype, int fraction_bits) {
  SparseProduct product(dtype, fraction_bits);
  product.bias_.assign(bias.begin(), bias.end());
  const std::vector<float> block_scales =
      weights.block_scale ? decode_all(*weights.scale_format, weights.block_scale) : std::vector<float>();
  std::vector<float> values(weights.cols);
  for (int64_t row = 0; row < weights.rows; ++row) {
    dequantize_row(weights, row, values);
    std::vector<Weight>& terms = product.rows_.emplace_back();
    for (int64_t column = 0; column < weights.cols; ++column) {
      if (values[column] == 0) continue;
      if (terms.size() == kMostTerms) return std::nullopt;
      std::array<float, 2> scales{weights.row_scale.empty() ? 1 : weights.row_scale[row], 1};
      if (!block_scales.empty())
        scales[1] =
            block_scales[row / weights.block_rows * weights.block_scale.dim(1) + column / weights.block_cols];
      terms.push_back({column, weight_values(values[column], scales, product.dtype_),
                       is_power_of_two(std::fabs(scales[0] * scales[1]))});
    }
  }
  return product;
}

// An accumulator aligns its terms to the largest, and may cut what each has below its last bit. One bit is
// spared for a carry. The error is doubled, since the unit sees codes, whose binades are not those of the
// scaled values.
float SparseProduct::accumulator_error(std::span<const Weight> row,
                                       std::span<const LegalValues> inputs) const {
  float largest = 0;
  for (const Weight& weight : row)
    largest = std::max(largest, (inputs[weight.column].hull() * weight.value.hull()).largest());
  if (largest == 0 || !std::isfinite(largest)) return 0;
  if (sums_in_dtype_ && static_cast<float>(row.size()) * largest >= dtype_.largest()) return kUnbounded;
  const float last_bit = std::ldexp(1.0F, std::ilogb(largest) + 1 - fraction_bits_);
  const auto is_kept_whole = [&](const Weight& weight) {
    const std::optional<float> input = short_number(inputs[weight.column]);
    const std::optional<float> value = short_number(weight.value);
    return weight.has_plain_scale && input && value && std::fmod(*input * *value, last_bit) == 0;
  };
  return std::ranges::all_of(row, is_kept_whole) ? 0 : 2 * static_cast<float>(row.size()) * last_bit;
}

LegalValues SparseProduct::sum(std::span<const Weight> row, std::span<const LegalValues> inputs) const {
  if (row.empty()) return LegalValues(0);
  const auto term = [&](const Weight& weight) { return inputs[weight.column] * weight.value; };
  LegalValues total = term(row.front());
  if (row.size() == 1) return total;
  for (const Weight& weight : row.subspan(1)) total = total + term(weight);
  const float error = accumulator_error(row, inputs);
  return total.map([=](ValueRange range) { return range.widened(error); });
}

std::vector<LegalValues> SparseProduct::operator()(std::span<const LegalValues> inputs) const {
  // An input that may overflow spoils every sum, since a weight of 0 makes NaN of it.
  if (!std::ranges::all_of(inputs, &LegalValues::finite))
    return std::vector(rows_.size(), LegalValues(kUnbounded));
  std::vector<LegalValues> results;
  results.reserve(rows_.size());
  for (size_t row = 0; row < rows_.size(); ++row) {
    results.push_back(sum(rows_[row], inputs));
    if (!bias_.empty())
      results.back() = results.back().maybe_rounded(dtype_) + LegalValues(bias_[row]).maybe_rounded(dtype_);
  }
  return results;
}

}  // namespace moecheck
