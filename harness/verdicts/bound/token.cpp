#include "harness/verdicts/bound/token.h"

#include <algorithm>
#include <cmath>

#include "reference/core/parallel.h"

namespace moecheck {
namespace {

double sum_of_magnitudes(std::span<const Contribution> terms, int64_t col) {
  double sum = 0;
  for (const Contribution& term : terms) sum += std::fabs(term.values[col]);
  return sum;
}

class TokenBound {
 public:
  TokenBound(const BoundedLayer& layer, Envelope& envelope)
      : layer_(layer), envelope_(envelope), rows_(envelope.rows) {}

  void operator()(const step::Round& step) {
    if (!step.rounds && !step.may_differ) return;
    for_each_row([&](int64_t row) {
      add_errors(
          row, [&](int64_t col) { return rounding_variance(layer_.dtype, Rounds::Maybe, rows_[row][col]); });
    });
  }

  void operator()(const step::Scale& step) {
    const std::vector<float> factors(rows_.width, step.factor);
    const bool rounds_otherwise = step.may_be_in_weights && !is_power_of_two(step.factor);
    for_each_row([&](int64_t row) {
      multiply(row, factors);
      for (Contribution& term : envelope_.contributions[row]) {
        for (float& move : term.moves) move *= step.factor;
      }
      if (rounds_otherwise) allow_scaled_weights(row);
    });
  }

 private:
  void for_each_row(const std::function<void(int64_t)>& body) const {
    parallel_for(std::ssize(envelope_.contributions), body);
  }

  // Draws errors that touch one value each. `widen` adds one to its value's variance, and returns what it
  // added.
  void add_errors(int64_t row, const std::function<double(int64_t col)>& widen) {
    ErrorSources errors(rows_.width);
    for (int64_t col = 0; col < rows_.width; ++col) {
      const auto value = static_cast<float>(rows_[row][col].value);
      errors.set(col, std::copysign(static_cast<float>(std::sqrt(widen(col))), value), draw_key(value, 3));
    }
    errors.add_draws(rows_.draw_count, rows_.draws, row * rows_.draw_count);
  }

  void multiply(int64_t row, std::span<const float> factors) {
    for (int64_t col = 0; col < rows_.width; ++col) {
      Uncertain& y = rows_[row][col];
      const double factor = factors[col];
      y = {y.value * factor, y.variance * factor * factor,
           (y.slack + kFewUlps * std::fabs(y.value)) * std::fabs(factor), y.lean * factor,
           y.carried * factor * factor};
      if (!std::isfinite(y.value + y.variance + y.slack)) y = {.slack = kUnbounded};
      for (Contribution& term : envelope_.contributions[row]) term.values[col] *= factors[col];
      for (int d = 0; d < rows_.draw_count; ++d) rows_.draws[row * rows_.draw_count + d][col] *= factors[col];
    }
  }

  // With the factor in the weights, they and the weighted results are rounded on another grid.
  void allow_scaled_weights(int64_t row) {
    const Grid& dtype = layer_.dtype;
    const bool rounds_weights = rounds_at(layer_.profile, RoundingPoint::Weight) != Rounds::Never;
    const std::vector<Contribution>& terms = envelope_.contributions[row];
    add_errors(row, [&](int64_t col) {
      Uncertain& y = rows_[row][col];
      const double magnitudes = sum_of_magnitudes(terms, col);
      if (rounds_weights) y.slack += dtype.relative_half_step() * magnitudes;
      if (!(magnitudes < dtype.largest())) y.slack = kUnbounded;
      double variance = 0;
      for (const Contribution& term : terms) {
        const double half_step = dtype.half_step(term.values[col]);
        variance += half_step * half_step / 3;
      }
      y.variance += variance;
      return variance;
    });
  }

  const BoundedLayer& layer_;
  Envelope& envelope_;
  UncertainRows& rows_;
};

}  // namespace

void bound_token_steps(const BoundedLayer& layer, std::span<const TokenStep> steps, Envelope& envelope) {
  TokenBound bound(layer, envelope);
  for (const TokenStep& next : steps) std::visit(bound, next);
}

}  // namespace moecheck
