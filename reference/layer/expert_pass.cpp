#include "reference/layer/expert_pass.h"

#include <algorithm>

#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

InputQuantizer input_quantizer(const Scheme& scheme, std::string variant, const Tensor& static_scale) {
  InputQuantizer quantizer{scheme.activations, std::move(variant)};
  if (static_scale && scheme.activations.takes_static_scale())
    quantizer.static_scale = to_floats(static_scale).at(0);
  if (quantizer.variant.empty()) {
    quantizer.variant = default_activation_quantizer(scheme.activations, quantizer.static_scale.has_value());
  }
  return quantizer;
}

}  // namespace

Matrix InputQuantizer::operator()(const Tensor& values) const {
  if (!active()) return dense_matrix(values);
  return needs_tensor_amax() ? quantize_part(values, quantization, variant, static_scale, tensor_amax)
                             : quantize(values, quantization, variant, static_scale);
}

ExpertArithmetic expert_arithmetic(const Profile& profile, const LayerSpec& spec, const Problem& problem,
                                   const Scheme& scheme) {
  // A profile's units and quantizers are those of the routed experts' scheme, and may not fit another.
  const bool routed_scheme = scheme == spec.scheme;
  const auto variant = [&](const std::string& declared) {
    return routed_scheme || (declared == "none" && spec.scheme.activations.scaled()) ? declared : "";
  };
  const auto projection = [&](const GemmArithmetic& gemm, RoundingPoint point) {
    return Projection{routed_scheme ? gemm : GemmArithmetic{}, profile.epilogue, scheme.dtype,
                      profile.rounds(point), profile.rounds(RoundingPoint::Bias)};
  };
  return {.x = input_quantizer(scheme, variant(profile.x_quant), problem.find("x_scale")),
          .act = input_quantizer(scheme, variant(profile.act_quant), problem.find("act_scale")),
          .first = projection(profile.gemm1, RoundingPoint::Gemm1),
          .second = projection(profile.gemm2, RoundingPoint::Gemm2),
          .activation = {profile.act_math, scheme.dtype, profile.rounds(RoundingPoint::ActFn),
                         profile.rounds(RoundingPoint::ActSteps)},
          .round_act = profile.rounds(RoundingPoint::Act) ||
                       (!scheme.activations.scaled() && profile.act_quant != "none")};
}

std::vector<float> route_weights(const Profile& profile, const Format& dtype, std::vector<float> weights) {
  if (profile.rounds(RoundingPoint::Weight)) round_all(dtype, weights);
  return weights;
}

ExpertPass::ExpertPass(const LayerSpec& spec, const Profile& profile, const ExpertArithmetic& arithmetic,
                       const ExpertRoutes& routes, Expert expert, const StageTap& observe)
    : spec_(spec),
      profile_(profile),
      arithmetic_(arithmetic),
      routes_(routes),
      expert_(std::move(expert)),
      observe_(observe),
      weight_on_(routes.shared() ? WeightOn::Output : spec.weight_on),
      weights_(route_weights(profile, *spec.scheme.dtype, routes.weights)) {}

std::vector<float> ExpertPass::activations(const Matrix& x) const {
  const bool weighted = weight_on_ == WeightOn::Gemm1;
  std::vector<float> z = project(arithmetic_.first, x, expert_.w13, expert_.b13,
                                 weighted ? std::span(weights_) : std::span<const float>());
  if (weighted && !arithmetic_.first.takes_router_weight()) apply_weights(z);
  observe_("gemm1", routes_, z);
  requantize(profile_.gemm1_quant, z);

  const int64_t width = expert_.w2.cols;
  std::vector<float> h(routes_.size() * width);
  parallel_for(routes_.size(), [&](int64_t route) {
    const std::span<float> row = std::span(h).subspan(route * width, width);
    activate(spec_.activation, arithmetic_.activation,
             std::span(z).subspan(route * expert_.w13.rows, expert_.w13.rows), row);
    if (arithmetic_.round_act) round_all(*spec_.scheme.dtype, row);
  });
  observe_("act", routes_, h);
  return h;
}

std::vector<float> ExpertPass::outputs(const std::vector<float>& h) const {
  std::vector<float> y = project(arithmetic_.second, second_input(h), expert_.w2, expert_.b2,
                                 skips_gemm2() ? std::span(weights_) : std::span<const float>());
  if (!skips_gemm2()) observe_("gemm2", routes_, y);
  if (defers_weight()) return y;
  if (weight_on_ == WeightOn::Output && !skips_gemm2()) apply_weights(y);
  if (profile_.rounds(RoundingPoint::Weighted)) round_all(*spec_.scheme.dtype, y);
  observe_("weighted", routes_, y);
  requantize(profile_.route_quant, y);
  return y;
}

std::vector<float> ExpertPass::unweighted_outputs(const std::vector<float>& h) const {
  return project(arithmetic_.second, second_input(h), expert_.w2, expert_.b2, {});
}

bool ExpertPass::defers_weight() const {
  const bool sum_multiplies = profile_.combine == Combine::Exact || profile_.combine == Combine::F32Fma;
  return sum_multiplies && weight_on_ == WeightOn::Output && !skips_gemm2() && !spec_.unsummed &&
         !profile_.rounds(RoundingPoint::Weighted) && !profile_.route_quant;
}

Matrix ExpertPass::second_input(const std::vector<float>& h) const {
  const Format& format = arithmetic_.round_act ? *spec_.scheme.dtype : kF32;
  return arithmetic_.act(encode_all(format, {routes_.size(), expert_.w2.cols}, h));
}

void ExpertPass::apply_weights(std::span<float> rows) const {
  const size_t width = rows.size() / weights_.size();
  for (size_t route = 0; route < weights_.size(); ++route) {
    for (float& value : rows.subspan(route * width, width)) value *= weights_[route];
  }
}

void ExpertPass::requantize(const std::optional<ExtraQuantization>& extra, std::span<float> rows) const {
  if (!extra) return;
  const InputQuantizer quantizer = input_quantizer(find_scheme(extra->scheme), extra->variant, {});
  const Tensor values =
      dequantize(quantizer(f32_tensor({routes_.size(), std::ssize(rows) / routes_.size()}, rows)));
  std::ranges::copy(values.values<float>(), rows.begin());
}

}  // namespace moecheck
