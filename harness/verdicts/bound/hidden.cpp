#include "harness/verdicts/bound/hidden.h"

#include "harness/verdicts/bound/quantizer_interval.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

// A value of GEMM1's result.
struct Preactivation {
  Interval value;
  float drift_share = 0;  // of its radius, for errors that do not cancel
  float dot = 0;          // with the bias, and unrounded
};

// GEMM1 of one expert under one choice. It is built before the weights are read, and asked afterwards.
class FirstGemm {
 public:
  FirstGemm(const BoundedLayer& layer, const ExpertRoutes& routes, const Expert& expert,
            const QuantizerChoice& choice, WeightProducts& products);

  const std::vector<uint8_t>& unbounded() const { return unbounded_; }
  Preactivation at(int64_t route, int64_t col, const Interval& weight) const;

 private:
  bool quantize_exactly(InputQuantizer quantizer, const Interval& amax, std::vector<Interval>& x);
  void request_flips(std::span<const Interval> x, bool dequantizes);
  float flip_radius(int64_t route, int64_t col) const;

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
                           &Interval::mid);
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
  for (int64_t route = 0; route < flips.rows(); ++route) {
    for (int64_t c = 0; c < hidden; ++c) {
      const Interval& value = x[route * hidden + c];
      // The last bits of a scale are left to at().
      float flip = value.radius() > 8 * kFewUlps * value.largest() ? value.radius() : 0;
      if (dequantizes) flip = std::max(flip, layer_.dtype.round(value, Rounds::Always).radius());
      flips[route][c] = flip;
    }
  }
  flips_at_most_ = &products_.request(flips, View::Magnitude);
  flips_.emplace(products_, flips);
}

float FirstGemm::flip_radius(int64_t route, int64_t col) const {
  if (flips_at_most_ == nullptr) return 0;
  const float likely =
      kNoiseReach * flips_->deviation(route, col) + std::fabs(flips_->through_mean(route, col));
  return std::min(flips_at_most_->data(route)[col], likely);
}

Preactivation FirstGemm::at(int64_t route, int64_t col, const Interval& weight) const {
  const DotError error =
      error_ ? error_->at(route, col) : DotError{declared_[route * expert_.w13.rows + col]};
  const float bias = expert_.b13.empty() ? 0 : expert_.b13[col];
  const float scale_error =
      flips_at_most_ == nullptr ? 0 : 4 * kFewUlps * (std::fabs(error.dot) + error.norm);
  const float radius = kNoiseReach * error.noise + error.bias + flip_radius(route, col) + scale_error +
                       kFewUlps * (std::fabs(error.dot) + std::fabs(bias));
  Interval z{error.dot - radius - error.below, error.dot, error.dot + radius + error.above};
  z = layer_.dtype.round(layer_.dtype.round(z, rounds_.before_bias) + bias, rounds_.after_bias);
  float drift = error.bias;
  if (weighted_) {
    drift = drift * weight.largest() + z.largest() * weight.radius();
    z = layer_.dtype.round((z * weight).with_fp32_error(), rounds_.after_weight);
  }
  return {z, drift < z.radius() ? drift / z.radius() : 1, error.dot + bias};
}

HiddenRows activate_rows(const BoundedLayer& layer, const ExpertRoutes& routes, const Expert& expert,
                         const FirstGemm& gemm, bool keep_z) {
  const int64_t width = expert.w2.cols;
  const int64_t cols = expert.w13.rows;
  const auto count = static_cast<size_t>(routes.size() * width);
  HiddenRows rows{width, std::vector<Interval>(count), std::vector<float>(count),
                  std::vector<uint32_t>(count), gemm.unbounded()};
  const bool weighted = layer.weight_on(routes) == WeightOn::Act;
  const ActivationInterval& activation = layer.activation(routes);
  const float limit = layer.freedom(routes).declared.activation.limit.value_or(kUnbounded);
  std::vector<Preactivation> row(cols);
  std::vector<Interval> z(cols);
  for (int64_t route = 0; route < routes.size(); ++route) {
    const Interval weight = layer.weight(routes, route);
    for (int64_t col = 0; col < cols; ++col) z[col] = (row[col] = gemm.at(route, col, weight)).value;
    if (keep_z) rows.z.insert(rows.z.end(), z.begin(), z.end());
    if (!std::ranges::all_of(z, &Interval::finite)) rows.unbounded[route] = 1;
    if (rows.unbounded[route] != 0) continue;
    if (const auto& extra = layer.freedom(routes).declared.gemm1_quant) {
      quantize_intervals(*extra, cols, z);
      // Under a scale's floor, a whole row goes to zero.
      for (int64_t col = 0; col < cols; ++col) {
        if (z[col].contains(0)) row[col].drift_share = 1;
      }
    }
    for (int64_t i = 0; i < width; ++i) {
      const int64_t up = cols - width + i;
      // Values that a clamp makes equal err alike, whatever they were before.
      const float gate_source = z[i].mid >= limit ? limit : row[i].dot;
      const float up_source = z[up].mid >= limit || (up != i && z[up].mid <= -limit) ? limit : row[up].dot;
      Interval h = activation(z[i], z[up]);
      const float weight_drift = weighted ? h.largest() * weight.radius() : 0;
      if (weighted)
        h = (layer.dtype.round(h, rounds_at(layer.profile, RoundingPoint::ActSteps)) * weight)
                .with_fp32_error();
      h = layer.dtype.round(h, layer.freedom(routes).act);
      rows.h[route * width + i] = h;
      rows.drift[route * width + i] =
          h.finite() ? h.radius() * std::max(row[i].drift_share, row[up].drift_share) + weight_drift : 0;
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
    if (std::ranges::all_of(part, &Interval::finite)) continue;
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
  for (const FirstGemm& gemm : gemms) results.push_back(activate_rows(layer, routes, expert, gemm, keep_z));
  return results;
}

}  // namespace moecheck
