#include "harness/verdicts/bound/routes.h"

#include "harness/verdicts/bound/interval_rows.h"
#include "harness/verdicts/bound/quantizer_interval.h"

namespace moecheck {
namespace {

// Errors can lean one way, as when a value is rounded twice, or when values crowd on one side of a step. They
// may then add up to this share of their worst case. It is fitted with verdict_rates_test.
constexpr float kLean = 0.25F;

// A result's small errors reach so many deviations, which decides what can happen at a later rounding. Both
// are fitted with verdict_rates_test.
constexpr double kLikelyReach = 4;
constexpr double kFarReach = 8;

double reach(const Uncertain& y, double deviations) { return deviations * std::sqrt(y.variance) + y.slack; }

// The variance of an error that is uniform up to half a step is a third of its square. It is a half when
// every other value is a tie, as happens to sums and products of values that were rounded before.
double add_rounding(const Grid& dtype, Uncertain& y) {
  const double error = reach(y, kFarReach);
  const bool in_range = static_cast<float>(std::fabs(y.value) + error) < dtype.largest();
  const double half_step = dtype.half_step(static_cast<float>(std::fabs(y.value) + reach(y, 1)));
  const double at_most = std::fabs(dtype.nearest(static_cast<float>(y.value)) - y.value) + error;
  const double variance = in_range ? lesser(half_step * half_step / 2, at_most * at_most) : 0;
  y.variance += variance;
  y.slack = in_range ? y.slack : kUnbounded;
  return variance;
}

// One route's results, field by field, so that loops over them vectorize.
struct RouteRow {
  explicit RouteRow(int64_t width)
      : value(width), variance(width), slack(width), carried(width), own(width) {}

  std::vector<double> value;
  std::vector<double> variance;
  std::vector<double> slack;
  std::vector<double> carried;
  std::vector<double> own;  // the variance of errors that touch one result only
};

MOECHECK_INTERVAL_LOOP
void start_row(const DotErrors& errors, CarriedError::Row moves, const float* biases, RouteRow& row) {
  MOECHECK_INDEPENDENT_ITERATIONS
  for (int64_t col = 0; col < std::ssize(row.value); ++col) {
    const DotError error = errors[col];
    const double moved = moves.deviation(col);
    const double through_mean = kLean * moves.through_mean(col);
    row.own[col] = double{error.noise} * error.noise;
    row.carried[col] = moved * moved + through_mean * through_mean;
    row.value[col] = error.dot;
    row.variance[col] = row.carried[col] + row.own[col];
    row.slack[col] = error.bias + greater(error.below, error.above) +
                     kFewUlps * (std::fabs(error.dot) + std::fabs(double{biases[col]}));
  }
}

MOECHECK_INTERVAL_LOOP
void round_row(Grid dtype, Rounds rounds, RouteRow& row) {
  if (rounds == Rounds::Never) return;
  MOECHECK_INDEPENDENT_ITERATIONS
  for (size_t col = 0; col < row.value.size(); ++col) {
    Uncertain y{row.value[col], row.variance[col], row.slack[col]};
    row.own[col] += add_rounding(dtype, y);
    row.variance[col] = y.variance;
    row.slack[col] = y.slack;
  }
}

MOECHECK_INTERVAL_LOOP
void weigh_row(Interval weight, RouteRow& row) {
  const double largest = weight.largest();
  MOECHECK_INDEPENDENT_ITERATIONS
  for (size_t col = 0; col < row.value.size(); ++col) {
    row.slack[col] = row.slack[col] * largest + std::fabs(row.value[col]) * weight.radius();
    row.value[col] *= weight.mid;
    row.variance[col] = row.variance[col] * largest * largest;
    row.carried[col] = row.carried[col] * largest * largest;
    row.own[col] = row.own[col] * largest * largest;
  }
}

// GEMM2 of one expert for one input. It is built before the weights are read, and asked afterwards.
class SecondGemm {
 public:
  SecondGemm(const BoundedLayer& layer, const ExpertRoutes& routes, const Expert& expert,
             const SecondInput& input, int draw_count, WeightProducts& products);

  UncertainRows results() &&;

 private:
  std::vector<Interval> quantized(const SecondInput& input);
  void bound_route(int64_t route, UncertainRows& results) const;
  float requantize(std::span<Uncertain> row, std::span<double> own_variances) const;

  const BoundedLayer& layer_;
  const ExpertRoutes& routes_;
  const SumModel& accumulator_;
  const Expert& expert_;
  const int draw_count_;
  std::vector<uint8_t> unbounded_;

  FloatRows h_moves_;
  std::optional<GemmError> error_;
  std::optional<CarriedError> moves_;
  const FloatRows* leans_ = nullptr;
  FloatRows* draws_ = nullptr;
  std::vector<uint32_t> route_keys_;
};

SecondGemm::SecondGemm(const BoundedLayer& layer, const ExpertRoutes& routes, const Expert& expert,
                       const SecondInput& input, int draw_count, WeightProducts& products)
    : layer_(layer),
      routes_(routes),
      accumulator_(layer.freedom(routes).second),
      expert_(expert),
      draw_count_(draw_count),
      unbounded_(input.hidden.unbounded),
      route_keys_(routes.size()) {
  const int64_t width = input.hidden.width;
  const std::vector<Interval> h = quantized(input);
  FloatRows values(routes.size(), width);
  FloatRows moves(routes.size(), width);
  FloatRows leans(routes.size(), width);
  FloatRows signed_moves(routes.size(), width);
  for (int64_t route = 0; route < routes.size(); ++route) {
    for (int64_t i = 0; i < width; ++i) {
      const int64_t index = route * width + i;
      const Interval& value = h[index];
      const bool flushed = accumulator_.flushes && value.smallest() < layer.dtype.smallest_normal();
      const float move = std::max(value.radius(), flushed ? std::fabs(value.mid) : 0);
      const float lean = flushed ? move : kLean * move + input.hidden.drift[index];
      const float sign = std::copysign(1.0F, input.hidden.h[index].mid);
      values[route][i] = value.mid;
      moves[route][i] = move;
      leans[route][i] = sign * lean;
      signed_moves[route][i] = sign * move;
      route_keys_[route] = route_keys_[route] * 31 + input.hidden.keys[index];
    }
  }
  error_.emplace(products, values, accumulator_, false);
  const DrawnErrors drawn = products.request_draws(signed_moves, input.hidden.keys, draw_count);
  draws_ = &drawn.draws;
  moves_.emplace(products, moves, drawn.sums);
  h_moves_ = std::move(moves);
  leans_ = &products.request(std::move(leans), View::Value);
}

std::vector<Interval> SecondGemm::quantized(const SecondInput& input) {
  std::vector<Interval> h = input.hidden.h;
  if (input.quantizer.needs_tensor_amax() && !input.tensor_amax.finite()) {
    std::ranges::fill(unbounded_, 1);
  } else {
    quantize_intervals(input.quantizer, input.tensor_amax, input.hidden.width, h);
  }
  // A 16-bit unit rounds whatever it is given.
  if (accumulator_.dequantizes || !input.quantizer.active()) round_intervals(layer_.dtype, Rounds::Maybe, h);
  clear_unbounded_rows(h, input.hidden.width, unbounded_);
  return h;
}

UncertainRows SecondGemm::results() && {
  UncertainRows results(routes_.size(), expert_.w2.rows, 0);
  results.draw_count = draw_count_;
  results.draws = std::move(*draws_);
  results.moves = std::move(h_moves_);
  if (layer_.freedom(routes_).declared.route_quant) results.code_errors.resize(routes_.size());
  for (int64_t route = 0; route < routes_.size(); ++route) {
    if (unbounded_[route] == 0 && layer_.weight(routes_, route).finite()) {
      bound_route(route, results);
    } else {
      std::ranges::fill(results[route], Uncertain{.slack = kUnbounded});
      std::fill(results.draws.data(route * draw_count_), results.draws.data((route + 1) * draw_count_), 0.0F);
    }
  }
  return results;
}

void SecondGemm::bound_route(int64_t route, UncertainRows& results) const {
  const bool weighted = layer_.weight_on(routes_) == WeightOn::Output;
  const Interval weight = weighted ? layer_.weight(routes_, route) : Interval::point(1);
  const EpilogueRounds rounds = layer_.epilogue_rounds(RoundingPoint::Gemm2, !expert_.b2.empty(), weighted);
  Rounds last = std::max(rounds.after_weight, rounds_at(layer_.profile, RoundingPoint::Weighted));
  if (weight.low == 1 && weight.high == 1 && rounds.after_bias != Rounds::Never) last = Rounds::Never;
  for (float& move : results.moves[route]) move *= weight.largest();

  const DotErrors errors = (*error_)[route];
  const CarriedError::Row moves = (*moves_)[route];
  std::vector<float> biases = expert_.b2;
  biases.resize(results.width);
  RouteRow fields(results.width);
  start_row(errors, moves, biases.data(), fields);
  round_row(layer_.dtype, rounds.before_bias, fields);
  for (size_t col = 0; col < expert_.b2.size(); ++col) fields.value[col] += biases[col];
  round_row(layer_.dtype, rounds.after_bias, fields);
  weigh_row(weight, fields);
  round_row(layer_.dtype, last, fields);

  const std::span<Uncertain> row = results[route];
  const float* leans = leans_->data(route);
  const double w = weight.mid;
  for (int64_t col = 0; col < results.width; ++col) {
    row[col] = {fields.value[col], fields.variance[col], fields.slack[col], leans[col] * w,
                fields.carried[col]};
    if (std::isfinite(row[col].value + row[col].variance + row[col].slack + row[col].lean)) continue;
    row[col] = {.slack = kUnbounded};
    fields.own[col] = 0;
  }
  if (layer_.freedom(routes_).declared.route_quant) results.code_errors[route] = requantize(row, fields.own);

  ErrorSources together(results.width);
  const uint32_t route_key = draw_key(1, route_keys_[route]);
  for (int64_t col = 0; col < results.width; ++col)
    together.set(col, static_cast<float>(kLean * moves.through_mean(col) * w), route_key);
  together.add_draws(draw_count_, results.draws, route * draw_count_,
                     std::copysign(weight.largest(), weight.mid));
  ErrorSources alone(results.width);
  for (int64_t col = 0; col < results.width; ++col) {
    alone.set(col, static_cast<float>(std::copysign(std::sqrt(fields.own[col]), row[col].value)),
              draw_key(errors.dot[col], 1));
  }
  alone.add_draws(draw_count_, results.draws, route * draw_count_);
}

// The results are uncertain by a good part of a step, so the quantization counts as one more error. Returns
// the route's code error.
float SecondGemm::requantize(std::span<Uncertain> row, std::span<double> own_variances) const {
  std::vector<Interval> values(row.size());
  std::ranges::transform(row, values.begin(), [](const Uncertain& y) {
    return Interval::point(static_cast<float>(y.value)).widened(static_cast<float>(reach(y, kLikelyReach)));
  });
  if (!std::ranges::all_of(values, &Interval::finite)) {
    std::ranges::fill(row, Uncertain{.slack = kUnbounded});
    return 0;
  }
  const ExtraQuantization& extra = layer_.freedom(routes_).declared.route_quant.value();
  std::vector<Interval> codes(row.size());
  std::ranges::transform(values, codes.begin(), Interval::point, &Interval::mid);
  quantize_intervals(extra, std::ssize(row), codes);
  quantize_intervals(extra, std::ssize(row), values);
  double error_roots = 0;
  double value_roots = 0;
  for (size_t col = 0; col < row.size(); ++col) {
    Uncertain& y = row[col];
    const double radius = std::max(values[col].high - y.value, y.value - values[col].low);
    // However uncertain the result, its error is about the distance to the code that it expects.
    const double to_code = std::max(codes[col].high - y.value, y.value - codes[col].low);
    const double size = std::max({radius - reach(y, kLikelyReach), radius / 4, to_code});
    y.variance += size * size;
    // Under a scale's floor, a whole row goes to zero.
    y.lean += values[col].contains(0) ? y.value : std::copysign(kLean * size, y.value);
    own_variances[col] += size * size;
    error_roots += std::sqrt(to_code);
    value_roots += std::sqrt(std::fabs(y.value));
  }
  return value_roots > 0 ? static_cast<float>(error_roots * error_roots / (value_roots * value_roots)) : 0;
}

}  // namespace

double rounding_variance(const Grid& dtype, Rounds rounds, Uncertain& y) {
  return rounds == Rounds::Never ? 0 : add_rounding(dtype, y);
}

std::vector<UncertainRows> bound_routes(const BoundedLayer& layer, const ExpertRoutes& routes,
                                        const std::vector<SecondInput>& inputs, int draw_count) {
  const Expert expert = layer.expert(routes.local);
  WeightProducts products(expert.w2, *layer.spec.scheme.dtype);
  std::vector<SecondGemm> gemms;
  gemms.reserve(inputs.size());
  for (const SecondInput& input : inputs)
    gemms.emplace_back(layer, routes, expert, input, draw_count, products);
  products.run();
  std::vector<UncertainRows> results;
  results.reserve(gemms.size());
  for (SecondGemm& gemm : gemms) results.push_back(std::move(gemm).results());
  return results;
}

}  // namespace moecheck
