#include "reference/layer/layer_plan.h"

#include <algorithm>

#include "reference/formats/convert.h"
#include "reference/layer/sender.h"

namespace moecheck {
namespace {

class ExpertPlanner {
 public:
  ExpertPlanner(const Problem& problem, const Profile& profile, const Scheme& scheme,
                const Activation& activation, WeightOn weight_on)
      : problem_(problem),
        spec_(layer_spec(problem)),
        profile_(profile),
        scheme_(scheme),
        activation_(activation),
        weight_on_(weight_on) {}

  // With `sender`, the experts take that quantizer's codes.
  ExpertPlan plan(const std::optional<InputQuantizer>& sender = {}) && {
    const bool rounds_act = profile_.rounds(RoundingPoint::Act) ||
                            (!scheme_.activations.scaled() && profile_.act_quant != "none");
    if (weight_on_ == WeightOn::Input) add(step::WeighInput{});
    add(step::Quantize{Half::First, sender ? *sender : quantizer(Half::First), scheme_.dtype,
                       sender.has_value()});
    add_gemm(Half::First, weight_on_ == WeightOn::Gemm1);
    if (weight_on_ == WeightOn::Gemm1) add(step::WeighGemm1{});
    add(step::Store{Stage::Gemm1, false});
    if (profile_.gemm1_quant) add(step::Requantize{Half::First, *profile_.gemm1_quant});
    add(step::Activate{activation_, profile_.activation_arithmetic(*scheme_.dtype)});
    if (weight_on_ == WeightOn::Act) add(step::WeighAct{profile_.rounds(RoundingPoint::ActSteps)});
    add(step::Store{Stage::Act, rounds_act});
    add(step::Quantize{Half::Second, quantizer(Half::Second), rounds_act ? scheme_.dtype : &kF32});
    add_second_gemm();
    return std::move(plan_);
  }

 private:
  void add(RouteStep next) { plan_.steps.push_back(std::move(next)); }

  // A profile's plain units and quantizers are those of the routed experts' scheme, and may not fit another.
  bool has_routed_scheme() const { return scheme_ == spec_.scheme; }

  InputQuantizer quantizer(Half half) const {
    const bool first = half == Half::First;
    const Tensor static_scale = problem_.find(first ? "x_scale" : "act_scale");
    if (const std::optional<SharedArithmetic>& own = profile_.shared; own && !has_routed_scheme())
      return input_quantizer(scheme_, first ? own->x_quant : own->act_quant, static_scale);
    const std::string& declared = first ? profile_.x_quant : profile_.act_quant;
    const bool applies = has_routed_scheme() || (declared == "none" && spec_.scheme.activations.scaled());
    return input_quantizer(scheme_, applies ? declared : "", static_scale);
  }

  // Returns whether the epilogue takes the weight.
  bool add_gemm(Half half, bool weighted) {
    const bool first = half == Half::First;
    Projection projection{first ? profile_.gemm1 : profile_.gemm2, profile_.epilogue, scheme_.dtype,
                          profile_.rounds(first ? RoundingPoint::Gemm1 : RoundingPoint::Gemm2),
                          profile_.rounds(RoundingPoint::Bias)};
    if (!has_routed_scheme()) projection.gemm = profile_.shared.value_or(SharedArithmetic()).gemm;
    const bool takes_weight = weighted && projection.takes_router_weight();
    add(step::Multiply{half, std::move(projection), takes_weight});
    return takes_weight;
  }

  void add_second_gemm() {
    const bool weighted = weight_on_ == WeightOn::Output;
    const bool in_epilogue = add_gemm(Half::Second, weighted);
    if (!in_epilogue) add(step::Store{Stage::Gemm2, false});
    const bool rounds = profile_.rounds(RoundingPoint::Weighted);
    const bool by_sum =
        weighted && profile_.sum_takes_weight() && !in_epilogue && !spec_.unsummed && !profile_.route_quant;
    if (weighted) add(step::WeighOutput{by_sum});
    if (!by_sum) add(step::Store{Stage::Weighted, rounds});
    if (profile_.route_quant) add(step::Requantize{Half::Second, *profile_.route_quant});
  }

  const Problem& problem_;
  const LayerSpec& spec_;
  const Profile& profile_;
  const Scheme scheme_;
  const Activation activation_;
  const WeightOn weight_on_;
  ExpertPlan plan_;
};

step::Project projection_by(const Problem& problem, const Profile& profile, const std::string& name) {
  const Tensor bias = problem.find(name + "_bias");
  return {dense_matrix(problem.find(name)), bias ? to_floats(bias) : std::vector<float>(),
          profile.latent.value_or(GemmArithmetic())};
}

std::vector<TokenStep> steps_before_routes(const Problem& problem, const Profile& profile) {
  if (layer_spec(problem).dispatch == Dispatch::Fp8 && !given_x_quantizer(problem, profile))
    return {step::Transmit{dispatch_quantizer(profile)}};
  if (!layer_spec(problem).latent) return {};
  return {projection_by(problem, profile, "latent_down")};
}

std::vector<TokenStep> steps_after_sum(const Problem& problem, const Profile& profile) {
  const LayerSpec& spec = layer_spec(problem);
  std::vector<TokenStep> steps;
  if (const std::optional<ScaledValue> scaled = profile.routed_scale;
      spec.routed_scale != 1 && scaled != ScaledValue::Weight) {
    steps.emplace_back(step::Round{scaled == ScaledValue::RoundedSum, !scaled});
    steps.emplace_back(step::Scale{spec.routed_scale, !scaled});
  }
  if (!spec.latent) return steps;
  if (const std::optional<float> eps = spec.latent->norm_eps) {
    constexpr step::Round kUnlessFused{true, true};
    steps.insert(steps.end(), {kUnlessFused, step::Normalize{*eps, profile.latent_norm_divides}, kUnlessFused,
                               step::ScaleColumns{to_floats(problem.find("latent_norm"))}});
  }
  steps.insert(steps.end(), {step::Round{true, false}, projection_by(problem, profile, "latent_up")});
  return steps;
}

}  // namespace

std::span<const RouteStep> ExpertPlan::before(Half half) const {
  return {steps.begin(), std::ranges::find_if(steps, [&](const RouteStep& candidate) {
            const auto* quantize = std::get_if<step::Quantize>(&candidate);
            return quantize != nullptr && quantize->half == half;
          })};
}

const InputQuantizer& ExpertPlan::quantizer(Half half) const {
  return std::get<step::Quantize>(steps.at(before(half).size())).quantizer;
}

std::vector<ExpertRoutes> LayerPlan::with_factors(std::vector<ExpertRoutes> experts) const {
  for (ExpertRoutes& routes : experts) {
    for (float& weight : routes.weights) weight *= routes.shared() ? shared_factor : routed_factor;
  }
  return experts;
}

LayerPlan plan_layer(const Problem& problem, const Profile& profile) {
  const LayerSpec& spec = layer_spec(problem);
  const WeightOn routed =
      spec.weight_on == WeightOn::Output && profile.weighs_act ? WeightOn::Act : spec.weight_on;
  // Before the activation, a weight would change what the shared expert computes.
  const WeightOn shared = spec.shared_fused && routed == WeightOn::Act ? routed : WeightOn::Output;
  const bool in_weights = profile.routed_scale == ScaledValue::Weight;
  return {.before_routes = steps_before_routes(problem, profile),
          .routed = ExpertPlanner(problem, profile, spec.scheme, spec.activation, routed)
                        .plan(given_x_quantizer(problem, profile)),
          .shared = ExpertPlanner(problem, profile, spec.shared_scheme.value_or(spec.scheme),
                                  spec.shared_activation(), shared)
                        .plan(),
          .after_sum = steps_after_sum(problem, profile),
          .routed_factor = in_weights ? spec.routed_scale : 1,
          // A fused one is part of the sum that is scaled, and must count once.
          .shared_factor = spec.shared_fused && !in_weights ? 1 / spec.routed_scale : 1};
}

}  // namespace moecheck
