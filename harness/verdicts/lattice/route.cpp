#include "harness/verdicts/lattice/route.h"

#include <algorithm>
#include <cmath>

#include "cases/generate/granule.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layer/sender.h"
#include "reference/quantize/quantizer.h"
#include "reference/quantize/variant.h"

namespace moecheck {
namespace {

std::optional<float> static_scale(const Problem& problem, std::string_view name) {
  const Tensor scale = problem.find(name);
  return scale ? std::optional(to_floats(scale).at(0)) : std::nullopt;
}

QuantizationStep make_step(const Quantization& quantization, const std::string& variant, bool open,
                           std::optional<float> scale) {
  const bool is_static = scale && quantization.takes_static_scale();
  if (open) return {quantization, legal_quantizers(quantization, is_static), scale};
  const bool is_default = variant.empty() || variant == "default";
  if (is_default) return {quantization, {default_activation_quantizer(quantization, is_static)}, scale};
  return {regrouped(quantization, check_quantizer_text(variant)), {variant}, scale};
}

// A separate shared expert in the same scheme keeps its own quantizer beside the sender's.
QuantizationStep x_step(const Scheme& scheme, const Problem& problem, const Profile& profile,
                        bool own_scheme) {
  const std::optional<float> scale = static_scale(problem, "x_scale");
  const bool open = own_scheme || profile.is_open(ProfileField::XQuant);
  const std::optional<InputQuantizer> sender =
      own_scheme ? std::nullopt : given_x_quantizer(problem, profile);
  if (!sender) return make_step(scheme.activations, profile.x_quant, open, scale);
  std::vector<std::string> variants;
  if (layer_spec(problem).shared_scheme) {
    variants = open ? legal_quantizers(scheme.activations, false)
                    : std::vector{input_quantizer(scheme, profile.x_quant).variant};
  }
  variants.push_back(sender->variant);
  return {scheme.activations, std::move(variants), scale};
}

QuantizationStep extra_step(const std::optional<ExtraQuantization>& extra) {
  if (!extra) return {{}, {}, {}};
  return make_step(find_scheme(extra->scheme).activations, extra->variant, extra->variant.empty(), {});
}

// A rounding to the dtype takes the noise away.
Certain without_noise(Certain value) {
  return value.known() && value.value != 0 ? Certain{value.value} : value;
}

}  // namespace

QuantizationSites::QuantizationSites(const Scheme& scheme, const Problem& problem, const Profile& profile,
                                     bool open)
    : x(x_step(scheme, problem, profile, open)),
      gemm1(extra_step(profile.gemm1_quant)),
      act(make_step(scheme.activations, profile.act_quant, open || profile.is_open(ProfileField::ActQuant),
                    static_scale(problem, "act_scale"))),
      route(extra_step(profile.route_quant)) {}

std::vector<Certain> certain_rows(const Tensor& rows) {
  const Format& dtype = float_format(rows.dtype());
  const std::vector<float> values = to_floats(rows);
  std::vector<Certain> certain(values.size());
  const int64_t cols = rows.dim(1);
  parallel_rows(rows.dim(0), cols, [&](int64_t row) {
    for (int64_t at = row * cols; at < (row + 1) * cols; ++at) {
      const bool repeats = at > row * cols && values[at] == values[at - 1];
      certain[at] = repeats ? certain[at - 1] : snap(dtype, values[at], 0);
    }
  });
  return certain;
}

std::vector<Certain> totals(std::span<const Tally> sums, const Accumulator& accumulator) {
  std::vector<Certain> values(sums.size());
  std::ranges::transform(sums, values.begin(), [&](const Tally& sum) {
    const Certain total = sum.total(accumulator);
    return total.noise == 0 ? total : snap(*accumulator.range, total.value, total.noise);
  });
  return values;
}

std::vector<Tally> RouteProof::run(std::span<const RouteStep> steps, Expert expert,
                                   std::vector<Certain> inputs) {
  if (routes_.size() == 0) return {};
  expert_ = std::move(expert);
  rows_ = std::move(inputs);
  for (const RouteStep& next : steps) std::visit([this](const auto& step) { apply(step); }, next);
  return std::move(sums_);
}

std::vector<Tally> RouteProof::run_zero_experts(std::vector<Certain> inputs) {
  rows_ = std::move(inputs);
  weigh_rows();
  sums_.resize(rows_.size());
  for (size_t i = 0; i < rows_.size(); ++i) {
    if (rows_[i].known()) sums_[i].add(rows_[i].value, rows_[i].noise);
    if (!rows_[i].known()) sums_[i] = kUnknownSum;
  }
  return std::move(sums_);
}

// Weights that the dtype holds lose nothing in a cast, so a router that shows none is off by fp32's ulps
// only.
Certain RouteProof::weight(int64_t route) const {
  const float value = routes_.weights[route];
  return snap(dtype_, value, hidden_weights_ ? std::fabs(value) * 0x1p-21 : 0);
}

void RouteProof::weigh_rows() {
  parallel_rows(routes_.size(), width(), [&](int64_t route) {
    const Certain factor = weight(route);
    for (Certain& value : std::span(rows_).subspan(route * width(), width()))
      value = product(dtype_, value, factor);
  });
}

// A product by the weight could round a sum a second time, unless it only shifts it.
void RouteProof::weigh_sums() {
  const int64_t cols = std::ssize(sums_) / routes_.size();
  for (int64_t route = 0; route < routes_.size(); ++route) {
    const Certain factor = weight(route);
    const bool only_shifts = granule(factor.value) == std::fabs(factor.value);
    for (Tally& sum : std::span(sums_).subspan(route * cols, cols))
      sum = only_shifts || sum.fits(widths_.any_sum) ? sum.times(factor) : kUnknownSum;
  }
}

void RouteProof::apply(const step::WeighInput&) {
  weigh_rows();
  std::ranges::transform(rows_, rows_.begin(), without_noise);
}

void RouteProof::apply(const step::Quantize& step) {
  (step.half == Half::First ? sites_.x : sites_.act).apply(rows_, width());
}

// A sum of GEMM2 need fit only the matrix unit, provided that no bias could round it a second time.
void RouteProof::apply(const step::Multiply& step) {
  const bool first = step.half == Half::First;
  const Matrix& matrix = first ? expert_.w13 : expert_.w2;
  const std::vector<float>& bias = first ? expert_.b13 : expert_.b2;
  const Accumulator& room = !first && bias.empty() ? widths_.matrix_unit : widths_.any_sum;
  sums_ = tally_products(rows_, matrix, dtype_, room);
  for (size_t i = 0; i < sums_.size(); ++i) {
    const float term = bias.empty() ? 0 : bias[i % bias.size()];
    if (std::isfinite(term)) sums_[i].add(term, 0);
    if (!std::isfinite(term) || !sums_[i].fits(room)) sums_[i] = kUnknownSum;
  }
}

void RouteProof::apply(const step::Requantize& step) {
  if (step.half == Half::First) return sites_.gemm1.apply(rows_, width());
  rows_ = totals(sums_, widths_.any_sum);
  sites_.route.apply(rows_, width());
  for (size_t i = 0; i < sums_.size(); ++i) sums_[i].noise = std::max(sums_[i].noise, rows_[i].noise);
}

Certain RouteProof::evaluate(double (*function)(const Activation&, double), const Activation& activation,
                             Certain input) const {
  if (!input.known()) return input;
  const double value = function(activation, input.value);
  double noise = 0;
  if (input.noise > 0) {
    for (const double end : {double{input.value} - input.noise, double{input.value} + input.noise})
      noise = std::max(noise, std::fabs(function(activation, end) - value));
  }
  return snap(dtype_, value, noise);
}

void RouteProof::apply(const step::Activate& step) {
  const bool gated = step.activation.gated;
  const int64_t cols = width();
  const int64_t channels = gated ? cols / 2 : cols;
  std::vector<Certain> h(routes_.size() * channels);
  parallel_rows(routes_.size(), cols, [&](int64_t row) {
    for (int64_t i = 0; i < channels; ++i) {
      const Certain up =
          gated ? evaluate(up_factor, step.activation, rows_[row * cols + channels + i]) : Certain{1};
      h[row * channels + i] =
          product(dtype_, evaluate(gate_factor, step.activation, rows_[row * cols + i]), up);
    }
  });
  rows_ = std::move(h);
}

// A certain value is the same whether it is rounded or not. GEMM2's sums stay open for the sum over routes.
void RouteProof::apply(const step::Store& step) {
  if (step.stage == Stage::Gemm1) rows_ = totals(sums_, widths_.any_sum);
}

}  // namespace moecheck
