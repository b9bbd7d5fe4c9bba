#include "harness/verdicts/bound/hidden.h"

#include "harness/verdicts/bound/interval_rows.h"
#include "harness/verdicts/bound/quantizer_interval.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

// A row of GEMM1's result.
struct Preactivations {
  std::vector<Interval> values;
  std::vector<float> drift_shares;  // of their radii, for errors that do not cancel
  std::vector<float> dots;          // with the bias, and unrounded
};

// The last bits of a scale are left to add_flips().
MOECHECK_INTERVAL_LOOP
void measure_flips(Grid dtype, bool dequantizes, std::span<const Interval> x, float* __restrict flips) {
  for (size_t c = 0; c < x.size(); ++c) {
    const float flip = x[c].radius() > 8 * kFewUlps * x[c].largest() ? x[c].radius() : 0;
    flips[c] = greater(flip, dequantizes ? dtype.round(x[c], Rounds::Always).radius() : 0);
  }
}

MOECHECK_INTERVAL_LOOP
void add_flips(const DotErrors& errors, CarriedError::Row flips, const float* at_most,
               float* __restrict radii) {
  for (int64_t col = 0; col < std::ssize(errors.dot); ++col) {
    const float likely = kNoiseReach * flips.deviation(col) + std::fabs(flips.through_mean(col));
    const float scale_error = 4 * kFewUlps * (std::fabs(errors.dot[col]) + errors.norm[col]);
    radii[col] = radii[col] + lesser(at_most[col], likely) + scale_error;
  }
}

MOECHECK_INTERVAL_LOOP
void surround_dots(const DotErrors& errors, const float* radii, const float* biases, Interval* __restrict z) {
  for (size_t col = 0; col < errors.dot.size(); ++col) {
    const DotError error = errors[col];
    const float radius = radii[col] + kFewUlps * (std::fabs(error.dot) + std::fabs(biases[col]));
    z[col] = {error.dot - radius - error.below, error.dot, error.dot + radius + error.above};
  }
}

MOECHECK_INTERVAL_LOOP
void divide_by_radii(std::span<const Interval> z, float* __restrict drifts) {
  for (size_t col = 0; col < z.size(); ++col) {
    const float share = drifts[col] / z[col].radius();
    drifts[col] = drifts[col] < z[col].radius() ? share : 1;
  }
}

// GEMM1 of one expert under one choice. It is built before the weights are read, and asked afterwards.
class FirstGemm {
 public:
  FirstGemm(const BoundedLayer& layer, const ExpertRoutes& routes, const Expert& expert,
            const QuantizerChoice& choice, WeightProducts& products);

  const std::vector<uint8_t>& unbounded() const { return unbounded_; }
  Preactivations at(int64_t route, const Interval& weight) const;

 private:
  bool quantize_exactly(InputQuantizer quantizer, const Interval& amax, std::vector<Interval>& x);
  void request_flips(std::span<const Interval> x, bool dequantizes);

  const BoundedLayer& layer_;
  const ExpertFreedom& freedom_;
  const Expert& expert_;
  WeightProducts& products_;
  const bool weighted_;
  const EpilogueRounds rounds_;
  std::vector<uint8_t> unbounded_;

  std::vector<float> declared_;  // the GEMM's result, where the profile fixes it
  std::optional<GemmError> error_;
  // Of inputs that may be quantized or rounded either way.
  const FloatRows* flips_at_most_ = nullptr;
  std::optional<CarriedError> flips_;
};

FirstGemm::FirstGemm(const BoundedLayer& layer, const ExpertRoutes& routes, const Expert& expert,
                     const QuantizerChoice& choice, WeightProducts& products)
    : layer_(layer),
      freedom_(layer.freedom(routes)),
      expert_(expert),
      products_(products),
      weighted_(layer.weight_on(routes) == WeightOn::Gemm1),
      rounds_(layer.epilogue_rounds(RoundingPoint::Gemm1, !expert.b13.empty(), weighted_)),
      unbounded_(routes.size()) {
  const int64_t hidden = expert.w13.cols;
  const InputQuantizer quantizer = layer.x_quantizer(routes, choice);
  std::vector<Interval> x = layer.inputs(routes, choice);
  Interval amax = layer.input_amax(routes, choice);
  if (quantizer.needs_tensor_amax() && !amax.finite()) {
    std::ranges::fill(x, Interval::point(kUnbounded));
    amax = {};
  }
  clear_unbounded_rows(x, hidden, unbounded_);
  if (!quantize_exactly(quantizer, amax, x)) {
    quantize_intervals(quantizer, amax, hidden, x);
    clear_unbounded_rows(x, hidden, unbounded_);
    request_flips(x, freedom_.first.dequantizes);
  }
  if (!declared_.empty()) return;
  FloatRows values(routes.size(), hidden);
  for (int64_t route = 0; route < routes.size(); ++route) {
    std::ranges::transform(std::span(x).subspan(route * hidden, hidden), values[route].begin(),
                           [](const Interval& value) { return value.mid; });
  }
  error_.emplace(products, values, freedom_.first, true);
}

// False if legal kernels may disagree on a code or a scale. Dividing by a power of two leaves them no room
// to.
bool FirstGemm::quantize_exactly(InputQuantizer quantizer, const Interval& amax, std::vector<Interval>& x) {
  if (quantizer.active() && freedom_.x_quant_open && quantizer.quantization.scale != &kE8m0) return false;
  if (quantizer.needs_tensor_amax() && amax.radius() > 0) return false;
  if (std::ranges::any_of(x, [](const Interval& value) { return value.low != value.high; })) return false;
  std::vector<float> values(x.size());
  std::ranges::transform(x, values.begin(), &Interval::mid);
  quantizer.tensor_amax = amax.mid;
  const Format& dtype = *layer_.spec.scheme.dtype;
  const Matrix quantized = quantizer(encode_all(dtype, {std::ssize(unbounded_), expert_.w13.cols}, values));
  const bool epilogue_matters =
      freedom_.first.narrow_splits > 0 && layer_.profile.is_open(ProfileField::Epilogue);
  if (!freedom_.gemm1_open && !epilogue_matters && !freedom_.declared.first.gemm.stream_k) {
    declared_ = project({freedom_.declared.first.gemm, layer_.profile.epilogue, &dtype}, quantized,
                        expert_.w13, {}, {});
  } else if (quantizer.active()) {
    const Tensor dequantized = dequantize(quantized);
    std::ranges::transform(dequantized.values<float>(), x.begin(), Interval::point);
  }
  return true;
}

void FirstGemm::request_flips(std::span<const Interval> x, bool dequantizes) {
  const int64_t hidden = expert_.w13.cols;
  FloatRows flips(std::ssize(unbounded_), hidden);
  for (int64_t route = 0; route < flips.rows(); ++route)
    measure_flips(layer_.dtype, dequantizes, x.subspan(route * hidden, hidden), flips.data(route));
  flips_at_most_ = &products_.request(flips, View::Magnitude);
  flips_.emplace(products_, flips);
}

Preactivations FirstGemm::at(int64_t route, const Interval& weight) const {
  const int64_t cols = expert_.w13.rows;
  DotErrors errors = error_ ? (*error_)[route] : DotErrors(cols);
  if (!error_) std::copy_n(&declared_[route * cols], cols, errors.dot.begin());
  std::vector<float> biases = expert_.b13;
  biases.resize(cols);
  std::vector<float> radii(cols);
  for (int64_t col = 0; col < cols; ++col) radii[col] = kNoiseReach * errors.noise[col] + errors.bias[col];
  if (flips_) add_flips(errors, (*flips_)[route], flips_at_most_->data(route), radii.data());

  std::vector<Interval> z(cols);
  surround_dots(errors, radii.data(), biases.data(), z.data());
  round_intervals(layer_.dtype, rounds_.before_bias, z);
  for (size_t col = 0; col < expert_.b13.size(); ++col) {
    z[col] = z[col] + biases[col];
    errors.dot[col] += biases[col];
  }
  round_intervals(layer_.dtype, rounds_.after_bias, z);
  std::vector<float> drifts = std::move(errors.bias);
  if (weighted_) {
    for (int64_t col = 0; col < cols; ++col)
      drifts[col] = drifts[col] * weight.largest() + z[col].largest() * weight.radius();
    scale_intervals(weight, z);
    round_intervals(layer_.dtype, rounds_.after_weight, z);
  }
  divide_by_radii(z, drifts.data());
  return {std::move(z), std::move(drifts), std::move(errors.dot)};
}

HiddenRows activate_rows(const BoundedLayer& layer, const ExpertRoutes& routes, const Expert& expert,
                         const QuantizerChoice& choice, const FirstGemm& gemm, bool keep_z) {
  const int64_t width = expert.w2.cols;
  const int64_t cols = expert.w13.rows;
  const auto count = static_cast<size_t>(routes.size() * width);
  HiddenRows rows{width, std::vector<Interval>(count), std::vector<float>(count),
                  std::vector<uint32_t>(count), gemm.unbounded()};
  const bool weighted = layer.weight_on(routes) == WeightOn::Act;
  const ActivationInterval& activation = layer.activation(routes);
  const float limit = layer.freedom(routes).declared.activation.limit.value_or(kUnbounded);
  const std::optional<InputQuantizer> extra = layer.gemm1_quantizer(choice);
  for (int64_t route = 0; route < routes.size(); ++route) {
    const Interval weight = layer.weight(routes, route);
    auto [z, drift_shares, dots] = gemm.at(route, weight);
    if (!all_finite(z)) rows.unbounded[route] = 1;
    if (rows.unbounded[route] != 0) std::ranges::fill(z, Interval());
    if (keep_z) rows.z.insert(rows.z.end(), z.begin(), z.end());
    if (rows.unbounded[route] != 0) continue;
    if (extra) {
      quantize_intervals(*extra, {}, cols, z);
      // Under a scale's floor, a whole row goes to zero.
      for (int64_t col = 0; col < cols; ++col) {
        if (z[col].contains(0)) drift_shares[col] = 1;
      }
    }
    std::vector<Interval> h = activation(std::span(z).first(width), std::span(z).last(width));
    float* drift = &rows.drift[route * width];
    if (weighted) {
      for (int64_t i = 0; i < width; ++i) drift[i] = h[i].largest() * weight.radius();
      round_intervals(layer.dtype, rounds_at(layer.profile, RoundingPoint::ActSteps), h);
      scale_intervals(weight, h);
    }
    round_intervals(layer.dtype, layer.freedom(routes).act, h);
    std::ranges::copy(h, rows.h.begin() + route * width);
    for (int64_t i = 0; i < width; ++i) {
      const int64_t up = cols - width + i;
      // Values that a clamp makes equal err alike, whatever they were before.
      const float gate_source = z[i].mid >= limit ? limit : dots[i];
      const float up_source = z[up].mid >= limit || (up != i && z[up].mid <= -limit) ? limit : dots[up];
      drift[i] = h[i].finite() ? h[i].radius() * greater(drift_shares[i], drift_shares[up]) + drift[i] : 0;
      rows.keys[route * width + i] = draw_key(gate_source, draw_key(up_source, 0));
    }
  }
  clear_unbounded_rows(rows.h, width, rows.unbounded);
  return rows;
}

}  // namespace

void clear_unbounded_rows(std::span<Interval> values, int64_t width, std::vector<uint8_t>& unbounded) {
  for (size_t row = 0; row < unbounded.size(); ++row) {
    const std::span<Interval> part = values.subspan(row * width, width);
    if (all_finite(part)) continue;
    std::ranges::fill(part, Interval());
    unbounded[row] = 1;
  }
}

std::vector<HiddenRows> bound_hidden(const BoundedLayer& layer, const ExpertRoutes& routes,
                                     const std::vector<QuantizerChoice>& choices, bool keep_z) {
  const Expert expert = layer.expert(routes.local);
  WeightProducts products(expert.w13, *layer.spec.scheme.dtype);
  std::vector<FirstGemm> gemms;
  gemms.reserve(choices.size());
  for (const QuantizerChoice& choice : choices) gemms.emplace_back(layer, routes, expert, choice, products);
  products.run();
  std::vector<HiddenRows> results;
  results.reserve(gemms.size());
  for (size_t i = 0; i < choices.size(); ++i)
    results.push_back(activate_rows(layer, routes, expert, choices[i], gemms[i], keep_z));
  return results;
}

}  // namespace moecheck
