#include "harness/verdicts/bound/token.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "harness/verdicts/bound/quantizer_interval.h"
#include "reference/core/parallel.h"

namespace moecheck {
namespace {

// A norm is taken as linear in the errors, which holds while they change its divisor by less than this.
constexpr double kMostNormError = 0.25;
// The error of a norm's sum of squares and its reciprocal square root, in fp32. It is fitted with
// verdict_rates_test, as is the limit above.
constexpr double kNormRoundoff = 16 * kFewUlps;

bool is_bounded(std::span<const Uncertain> row) {
  return std::ranges::all_of(row, [](const Uncertain& y) { return std::isfinite(y.slack); });
}

double sum_of_magnitudes(std::span<const Contribution> terms, int64_t col) {
  double sum = 0;
  for (const Contribution& term : terms) sum += std::fabs(term.values[col]);
  return sum;
}

// What dividing `y` and its error by 1 + e adds to the terms that are linear in e, for any |e| up to `reach`.
double beyond_linear(const Uncertain& y, double reach) {
  if (reach < kMostNormError) return 0;
  if (reach >= 1) return kUnbounded;
  return (reach * std::fabs(y.value) + y.slack + std::sqrt(y.variance)) * reach / (1 - reach);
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

  void operator()(const step::ScaleColumns& step) {
    for_each_row([&](int64_t row) { multiply(row, step.factors); });
  }

  void operator()(const step::Normalize& step) {
    for_each_row([&](int64_t row) { normalize(row, step.eps); });
  }

  void operator()(const step::Project& step);

  // It comes first, so the values are exact, and only a quotient near a tie leaves a choice.
  void operator()(const step::Transmit& step) {
    for_each_row([&](int64_t row) {
      if (!is_bounded(rows_[row]))
        return static_cast<void>(std::ranges::fill(rows_[row], Uncertain{.slack = kUnbounded}));
      std::vector<Interval> values(rows_.width);
      std::ranges::transform(rows_[row], values.begin(),
                             [](const Uncertain& y) { return Interval::point(static_cast<float>(y.value)); });
      quantize_intervals(step.quantizer, {}, rows_.width, values);
      std::ranges::transform(values, rows_[row].begin(), [&](const Interval& sent) {
        const Interval received = layer_.dtype.round(sent, Rounds::Always);
        return Uncertain{.value = received.mid, .slack = received.radius()};
      });
    });
  }

 private:
  void normalize(int64_t row, double eps);
  double slack_as_error(int64_t row);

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

// An error d of the row moves its normalized form n by d - n (n . d) / width.
void TokenBound::normalize(int64_t row, double eps) {
  const std::span<Uncertain> values = rows_[row];
  const auto width = static_cast<double>(rows_.width);
  double squares = 0;
  for (const Uncertain& y : values) squares += y.value * y.value;
  multiply(row, std::vector(values.size(), static_cast<float>(1 / std::sqrt(squares / width + eps))));

  double gain_slack = kNormRoundoff;
  double lean = 0;
  for (const Uncertain& y : values) {
    gain_slack += (std::fabs(y.value) * y.slack + y.slack * y.slack + 4 * y.variance) / width;
    lean += y.value * y.lean / width;
  }
  gain_slack += std::fabs(lean);
  double gain_variance = 0;
  for (int d = 0; d < rows_.draw_count; ++d) {
    const std::span<float> draw = rows_.draws[row * rows_.draw_count + d];
    double gain = 0;
    for (size_t col = 0; col < values.size(); ++col) gain += values[col].value * draw[col] / width;
    for (size_t col = 0; col < values.size(); ++col)
      draw[col] -= static_cast<float>(gain * values[col].value);
    gain_variance += gain * gain / rows_.draw_count;
  }
  const double gain_error = gain_slack + kNoiseReach * std::sqrt(gain_variance);
  const bool in_range = std::isfinite(gain_error) && squares < std::numeric_limits<float>::max();
  for (Uncertain& y : values) {
    const double further = gain_slack * std::fabs(y.value) + beyond_linear(y, gain_error);
    y.variance += gain_variance * y.value * y.value;
    // The result has an RMS of at most 1, whatever the errors are.
    y.slack = in_range ? y.slack + std::min(further, 1 + std::fabs(y.value)) : kUnbounded;
  }
}

// Slack of unknown sign would add up over a whole row of weights, as no kernel's errors do. It becomes one
// more random error. What is left is its share of the routes' results, as a rounded router weight has:
// returns that.
double TokenBound::slack_as_error(int64_t row) {
  double along = 0;
  double squares = 0;
  add_errors(row, [&](int64_t col) {
    Uncertain& y = rows_[row][col];
    const double magnitudes = sum_of_magnitudes(envelope_.contributions[row], col);
    along += y.slack * magnitudes;
    squares += magnitudes * magnitudes;
    y.variance += y.slack * y.slack;
    return y.slack * y.slack;
  });
  return squares > 0 ? along / squares : 0;
}

// The draws go through the matrix, and so keep showing how the errors go together.
void TokenBound::operator()(const step::Project& step) {
  const int64_t count = std::ssize(envelope_.contributions);
  std::vector<int64_t> first_term{0};
  for (const auto& terms : envelope_.contributions)
    first_term.push_back(first_term.back() + std::ssize(terms));
  FloatRows values(count, rows_.width);
  FloatRows deviations(count, rows_.width);
  FloatRows slacks(count, rows_.width);
  FloatRows leans(count, rows_.width);
  FloatRows terms(first_term.back(), rows_.width);
  std::vector<double> shares(count, kUnbounded);
  for_each_row([&](int64_t row) {
    if (!is_bounded(rows_[row])) return;
    shares[row] = slack_as_error(row);
    for (int64_t col = 0; col < rows_.width; ++col) {
      const Uncertain& y = rows_[row][col];
      values[row][col] = static_cast<float>(y.value);
      deviations[row][col] = static_cast<float>(std::sqrt(y.variance));
      slacks[row][col] = static_cast<float>(y.slack);
      leans[row][col] = static_cast<float>(y.lean);
    }
    for (int64_t term = first_term[row]; term < first_term[row + 1]; ++term)
      std::ranges::copy(envelope_.contributions[row][term - first_term[row]].values, terms.data(term));
  });

  const Format& dtype = *layer_.spec.scheme.dtype;
  WeightProducts products(step.matrix, dtype);
  const GemmError gemm(products, values,
                       sum_model({}, true, find_scheme(dtype.name), false, layer_.submission.arch), true);
  const CarriedError carried(products, deviations);
  const CarriedError slack(products, slacks);
  const FloatRows& new_leans = products.request(std::move(leans), View::Value);
  const FloatRows& new_terms = products.request(std::move(terms), View::Value);
  const FloatRows& new_draws = products.request(std::move(rows_.draws), View::Value);
  products.run();

  rows_ = {count, step.matrix.rows, rows_.draw_count};
  rows_.draws = new_draws;
  for_each_row([&](int64_t row) {
    std::vector<Contribution>& own = envelope_.contributions[row];
    for (int64_t i = 0; i < std::ssize(own); ++i) {
      own[i].values.assign(new_terms[first_term[row] + i].begin(), new_terms[first_term[row] + i].end());
      std::ranges::fill(own[i].moves, 0.0F);  // their errors are no longer `carried`
    }
    const DotErrors errors = gemm[row];
    for (int64_t col = 0; col < rows_.width; ++col) {
      const DotError error = errors[col];
      const double bias = step.bias.empty() ? 0 : step.bias[col];
      const double deviation = carried[row].deviation(col);
      const Uncertain y{error.dot + bias, deviation * deviation,
                        error.bias + std::max(error.below, error.above) +
                            kFewUlps * (std::fabs(error.dot) + std::fabs(bias)) +
                            std::fabs(slack[row].through_mean(col)) +
                            shares[row] * sum_of_magnitudes(own, col),
                        new_leans[row][col]};
      const bool finite = std::isfinite(y.value + y.variance + y.slack + y.lean + error.noise);
      rows_[row][col] = finite ? y : Uncertain{.slack = kUnbounded};
    }
    add_errors(row, [&](int64_t col) {
      const double noise = is_bounded(rows_[row].subspan(col, 1)) ? errors.noise[col] : 0;
      rows_[row][col].variance += noise * noise;
      return noise * noise;
    });
  });
}

}  // namespace

void bound_token_steps(const BoundedLayer& layer, std::span<const TokenStep> steps, Envelope& envelope) {
  TokenBound bound(layer, envelope);
  for (const TokenStep& next : steps) std::visit(bound, next);
}

}  // namespace moecheck
