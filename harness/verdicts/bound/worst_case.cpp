#include "harness/verdicts/bound/worst_case.h"

#include <cmath>

namespace moecheck {
namespace {

// A rounding is at most sqrt(3) of its deviations, and an accumulator's noise is taken to reach four. That is
// fitted with verdict_rates_test.
constexpr double kOwnReach = 4;
// W2 and the products with it may be rounded to 16 bits, which acts on the moves too. Two roundings to bf16
// add at most 2^-7.
constexpr double kMoveMargin = 1.02;

double worst_through(const Matrix& w2, std::span<const double> probe, std::span<const float> moves) {
  std::vector<double> sensitivities(w2.cols);
  std::vector<float> weights(w2.cols);
  for (int64_t col = 0; col < w2.rows; ++col) {
    if (probe[col] == 0) continue;
    dequantize_row(w2, col, weights);
    for (int64_t i = 0; i < w2.cols; ++i) sensitivities[i] += probe[col] * weights[i];
  }
  double worst = 0;
  for (int64_t i = 0; i < w2.cols; ++i) worst += std::fabs(sensitivities[i]) * moves[i];
  return worst;
}

}  // namespace

double worst_gain_error(const BoundedLayer& layer, const Envelope& envelope, int64_t row) {
  const std::span<const Uncertain> values = envelope.rows[row];
  std::vector<double> probe(values.size());
  double worst = 0;
  for (size_t col = 0; col < values.size(); ++col) {
    const Uncertain& y = values[col];
    if (!std::isfinite(y.slack) || y.variance == 0) continue;
    probe[col] = y.value / (y.variance + y.slack * y.slack);
    worst += std::fabs(probe[col]) * (y.slack + kOwnReach * std::sqrt(std::max(y.variance - y.carried, 0.0)));
  }
  for (const Contribution& route : envelope.contributions[row]) {
    if (route.local != kZeroExperts)
      worst += kMoveMargin * worst_through(layer.expert(route.local).w2, probe, route.moves);
  }
  return worst;
}

}  // namespace moecheck
