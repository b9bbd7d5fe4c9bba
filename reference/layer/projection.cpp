#include "reference/layer/projection.h"

#include <algorithm>
#include <utility>

#include "reference/core/parallel.h"

namespace moecheck {
namespace {

using Steps = std::vector<EpilogueStep>;

bool names(std::span<const EpilogueStep> steps, EpilogueStep step) {
  return std::ranges::find(steps, step) != steps.end();
}

bool applies_activation_scale(std::span<const EpilogueStep> steps) {
  return names(steps, EpilogueStep::ActivationScale) || names(steps, EpilogueStep::ScaleProduct);
}

bool applies_weight_scale(std::span<const EpilogueStep> steps) {
  return names(steps, EpilogueStep::WeightScale) || names(steps, EpilogueStep::ScaleProduct);
}

// The router weight must multiply the bias too, so an epilogue that takes the one also takes the other.
Steps with_bias_placed(Steps steps) {
  const auto weight = std::ranges::find(steps, EpilogueStep::RouterWeight);
  if (weight != steps.end() && !names(steps, EpilogueStep::Bias)) {
    steps.insert(weight + 1 == steps.end() ? weight : steps.end(), EpilogueStep::Bias);
  }
  return steps;
}

// What one row's accumulators meet. An absent factor is 1, which changes no bit.
struct RowFactors {
  float activation_scale = 1;
  std::span<const float> weight_scales;
  std::span<const float> bias;
  float router_weight = 1;

  float weight_scale(size_t column) const { return weight_scales.empty() ? 1 : weight_scales[column]; }
};

void add_bias(const RowFactors& factors, std::span<const EpilogueStep> before,
              std::span<const EpilogueStep> after, std::span<float> row) {
  const float taken = names(before, EpilogueStep::RouterWeight) ? factors.router_weight : 1;
  const float activation_scale = applies_activation_scale(after) ? factors.activation_scale : 1;
  const bool weight_scale_follows = applies_weight_scale(after);
  for (size_t n = 0; n < factors.bias.size(); ++n) {
    row[n] +=
        factors.bias[n] / (activation_scale * (weight_scale_follows ? factors.weight_scale(n) : 1)) * taken;
  }
}

void run_epilogue(std::span<const EpilogueStep> steps, const RowFactors& factors, std::span<float> row) {
  const auto scale_by = [&](float factor) {
    if (factor == 1) return;
    for (float& value : row) value *= factor;
  };
  for (size_t i = 0; i < steps.size(); ++i) {
    switch (steps[i]) {
      case EpilogueStep::ActivationScale:
        scale_by(factors.activation_scale);
        break;
      case EpilogueStep::WeightScale:
        for (size_t n = 0; n < factors.weight_scales.size(); ++n) row[n] *= factors.weight_scales[n];
        break;
      case EpilogueStep::ScaleProduct:
        for (size_t n = 0; n < row.size(); ++n) row[n] *= factors.activation_scale * factors.weight_scale(n);
        break;
      case EpilogueStep::Bias:
        add_bias(factors, steps.first(i), steps.subspan(i + 1), row);
        break;
      case EpilogueStep::RouterWeight:
        scale_by(factors.router_weight);
        break;
    }
  }
}

void multiply_tile(const Projection& projection, const Matrix& a, const Matrix& b, const CutTile& tile,
                   std::span<float> result) {
  GemmArithmetic gemm = projection.gemm;
  gemm.cuts = tile.cuts;
  const int64_t width = tile.end_column - tile.first_column;
  std::vector<float> values((tile.end_row - tile.first_row) * width);
  multiply(slice_rows(a, tile.first_row, tile.end_row), slice_rows(b, tile.first_column, tile.end_column),
           gemm, *projection.dtype, values);
  for (int64_t row = tile.first_row; row < tile.end_row; ++row)
    std::ranges::copy(std::span(values).subspan((row - tile.first_row) * width, width),
                      result.begin() + row * b.rows + tile.first_column);
}

}  // namespace

bool Projection::takes_router_weight() const { return names(epilogue, EpilogueStep::RouterWeight); }

std::vector<float> project(const Projection& projection, Matrix a, Matrix b, std::span<const float> bias,
                           std::span<const float> router_weights, std::span<const CutTile> cut_tiles) {
  if (projection.gemm.rounds_scales) b = with_rounded_scales(std::move(b), *projection.dtype);
  const Steps steps = with_bias_placed(projection.epilogue);
  std::vector<float> activation_scales;
  std::vector<float> weight_scales;
  if (projection.gemm.scaling != Scaling::Exact) {
    if (applies_activation_scale(steps)) std::swap(activation_scales, a.row_scale);
    if (applies_weight_scale(steps)) std::swap(weight_scales, b.row_scale);
  }
  std::vector<float> result(a.rows * b.rows);
  multiply(a, b, projection.gemm, *projection.dtype, result);
  for (const CutTile& tile : cut_tiles) multiply_tile(projection, a, b, tile, result);

  const bool bias_follows = !bias.empty() && !names(steps, EpilogueStep::Bias);
  parallel_for(a.rows, [&](int64_t m) {
    const std::span<float> row = std::span(result).subspan(m * b.rows, b.rows);
    const RowFactors factors{activation_scales.empty() ? 1 : activation_scales[m], weight_scales, bias,
                             router_weights.empty() ? 1 : router_weights[m]};
    run_epilogue(steps, factors, row);
    if (projection.round_result) round_all(*projection.dtype, row);
    if (!bias_follows) return;
    add_bias(factors, {}, {}, row);
    if (projection.round_bias) round_all(*projection.dtype, row);
  });
  return result;
}

}  // namespace moecheck
