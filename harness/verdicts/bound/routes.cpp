#include "harness/verdicts/bound/routes.h"

#include "harness/verdicts/bound/quantizer_interval.h"

namespace moecheck {
namespace {

// How much of their sum errors may add up to by leaning one way: rounding twice does, and so do values that
// crowd on one side of a step. Fitted: docs/bound.md lists which constants are.
constexpr float kLean = 0.25F;

// The values that a result's small errors reach, for deciding what can happen at a later rounding.
constexpr double kLikelyReach = 4;
constexpr double kFarReach = 8;

double reach(const Uncertain& y, double deviations) { return deviations * std::sqrt(y.variance) + y.slack; }

// GEMM2 of one expert for one input. It is built before the weights are read, and asked afterwards.
class SecondGemm {
 public:
  SecondGemm(const BoundedLayer& layer, const ExpertRoutes& routes, const Expert& expert,
             const SecondInput& input, int draw_count, WeightProducts& products);

  UncertainRows results() const;

 private:
  std::vector<Interval> quantized(const SecondInput& input);
  void bound_route(int64_t route, UncertainRows& results) const;
  void requantize(std::span<Uncertain> row, std::span<double> own_variances) const;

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
  const FloatRows* draws_ = nullptr;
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
  FloatRows draws(routes.size() * draw_count, width);
  ErrorSources sources(width);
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
      sources.set(i, sign * move, input.hidden.keys[index]);
      route_keys_[route] = route_keys_[route] * 31 + input.hidden.keys[index];
    }
    sources.add_draws(draw_count, draws, route * draw_count);
  }
  error_.emplace(products, values, accumulator_, false);
  moves_.emplace(products, moves);
  h_moves_ = std::move(moves);
  leans_ = &products.request(std::move(leans), View::Value);
  draws_ = &products.request(std::move(draws), View::Value);
}

std::vector<Interval> SecondGemm::quantized(const SecondInput& input) {
  std::vector<Interval> h = input.hidden.h;
  if (input.quantizer.needs_tensor_amax() && !input.tensor_amax.finite()) {
    std::ranges::fill(unbounded_, 1);
  } else {
    quantize_intervals(input.quantizer, input.tensor_amax, input.hidden.width, h);
  }
  // A 16-bit unit rounds whatever it is given.
  if (accumulator_.dequantizes || !input.quantizer.active()) {
    for (Interval& value : h) value = layer_.dtype.round(value, Rounds::Maybe);
  }
  clear_unbounded_rows(h, input.hidden.width, unbounded_);
  return h;
}

UncertainRows SecondGemm::results() const {
  UncertainRows results(routes_.size(), expert_.w2.rows, draw_count_);
  results.moves = h_moves_;
  for (int64_t route = 0; route < routes_.size(); ++route) {
    if (unbounded_[route] == 0 && layer_.weight(routes_, route).finite()) {
      bound_route(route, results);
    } else {
      std::ranges::fill(results[route], Uncertain{.slack = kUnbounded});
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
  const double w = weight.mid;
  const double largest_w = weight.largest();

  for (float& move : results.moves[route]) move *= static_cast<float>(largest_w);
  const std::span<Uncertain> row = results[route];
  std::vector<double> own_variances(row.size());  // of errors that touch one result only
  ErrorSources together(results.width);
  for (int64_t col = 0; col < results.width; ++col) {
    const DotError error = error_->at(route, col);
    const double bias = expert_.b2.empty() ? 0 : expert_.b2[col];
    const double moved = moves_->deviation(route, col);
    const double through_mean = kLean * moves_->through_mean(route, col);
    double own = double{error.noise} * error.noise;
    Uncertain y{error.dot, moved * moved + through_mean * through_mean + own,
                error.bias + std::max(error.below, error.above) +
                    kFewUlps * (std::fabs(error.dot) + std::fabs(bias))};
    own += rounding_variance(layer_.dtype, rounds.before_bias, y);
    y.value += bias;
    own += rounding_variance(layer_.dtype, rounds.after_bias, y);
    y = {y.value * w, y.variance * largest_w * largest_w,
         y.slack * largest_w + std::fabs(y.value) * weight.radius(), leans_->data(route)[col] * w,
         (moved * moved + through_mean * through_mean) * largest_w * largest_w};
    own = own * largest_w * largest_w + rounding_variance(layer_.dtype, last, y);
    const bool finite = std::isfinite(y.value + y.variance + y.slack + y.lean);
    row[col] = finite ? y : Uncertain{.slack = kUnbounded};
    own_variances[col] = finite ? own : 0;
    together.set(col, static_cast<float>(through_mean * w), draw_key(1, route_keys_[route]));
  }
  if (layer_.freedom(routes_).declared.route_quant) requantize(row, own_variances);

  ErrorSources alone(results.width);
  for (int64_t col = 0; col < results.width; ++col) {
    alone.set(col, static_cast<float>(std::copysign(std::sqrt(own_variances[col]), row[col].value)),
              draw_key(error_->dot(route, col), 1));
  }
  add_rows(*draws_, route * draw_count_, std::copysign(weight.largest(), weight.mid), results.draws,
           route * draw_count_, draw_count_);
  together.add_draws(draw_count_, results.draws, route * draw_count_);
  alone.add_draws(draw_count_, results.draws, route * draw_count_);
}

// The results are uncertain by a good part of a step, so the quantization counts as one more error.
void SecondGemm::requantize(std::span<Uncertain> row, std::span<double> own_variances) const {
  std::vector<Interval> values(row.size());
  std::ranges::transform(row, values.begin(), [](const Uncertain& y) {
    return Interval::point(static_cast<float>(y.value)).widened(static_cast<float>(reach(y, kLikelyReach)));
  });
  if (!std::ranges::all_of(values, &Interval::finite)) {
    std::ranges::fill(row, Uncertain{.slack = kUnbounded});
    return;
  }
  const ExtraQuantization& extra = layer_.freedom(routes_).declared.route_quant.value();
  std::vector<Interval> codes(row.size());
  std::ranges::transform(values, codes.begin(), Interval::point, &Interval::mid);
  quantize_intervals(extra, std::ssize(row), codes);
  quantize_intervals(extra, std::ssize(row), values);
  for (size_t col = 0; col < row.size(); ++col) {
    Uncertain& y = row[col];
    const double radius = std::max(values[col].high - y.value, y.value - values[col].low);
    // However uncertain the result, its error is about the distance to the code that it expects.
    const double size = std::max(
        {radius - reach(y, kLikelyReach), radius / 4, codes[col].high - y.value, y.value - codes[col].low});
    y.variance += size * size;
    // Under a scale's floor, a whole row goes to zero.
    y.lean += values[col].contains(0) ? y.value : std::copysign(kLean * size, y.value);
    own_variances[col] += size * size;
  }
}

}  // namespace

// The variance of an error that is uniform up to half a step is a third of its square. It is a half when
// every other value is a tie, as happens to sums and products of values that were rounded before.
double rounding_variance(const Grid& dtype, Rounds rounds, Uncertain& y) {
  if (rounds == Rounds::Never) return 0;
  const double error = reach(y, kFarReach);
  const auto largest = static_cast<float>(std::fabs(y.value) + error);
  if (!(largest < dtype.largest())) {
    y.slack = kUnbounded;
    return 0;
  }
  const double half_step = dtype.half_step(static_cast<float>(std::fabs(y.value) + reach(y, 1)));
  const double at_most = std::fabs(dtype.nearest(static_cast<float>(y.value)) - y.value) + error;
  const double variance = std::min(half_step * half_step / 2, at_most * at_most);
  y.variance += variance;
  return variance;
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
  for (const SecondGemm& gemm : gemms) results.push_back(gemm.results());
  return results;
}

}  // namespace moecheck
