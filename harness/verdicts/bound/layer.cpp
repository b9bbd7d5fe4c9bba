#include "harness/verdicts/bound/layer.h"

#include "harness/verdicts/bound/token.h"
#include "harness/verdicts/compare.h"
#include "reference/core/overloaded.h"
#include "reference/formats/convert.h"
#include "reference/functions/elementary.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

constexpr int64_t kMostRoutesAtATime = 128;
constexpr size_t kMostKeptBytes = size_t{512} << 20;

DeclaredExpert read_steps(const ExpertPlan& plan) {
  DeclaredExpert expert;
  const Overloaded read{
      [&](const step::WeighInput&) { expert.weight_on = WeightOn::Input; },
      [&](const step::Quantize& step) {
        (step.half == Half::First ? expert.x : expert.act) = step.quantizer;
        expert.x_by_sender |= step.by_sender;
      },
      [&](const step::Multiply& step) {
        if (step.half == Half::First) expert.first = step.projection;
      },
      [&](const step::WeighGemm1&) { expert.weight_on = WeightOn::Gemm1; },
      [&](const step::Requantize& step) {
        if (step.half == Half::Second) expert.route_quant = step.extra;
      },
      [&](const step::Activate& step) { expert.activation = step.activation; },
      [&](const step::WeighAct&) { expert.weight_on = WeightOn::Act; },
      [&](const step::WeighOutput&) { expert.weight_on = WeightOn::Output; },
      [&](const step::Store& step) { expert.round_act |= step.stage == Stage::Act && step.rounds; }};
  for (const RouteStep& next : plan.steps) std::visit(read, next);
  return expert;
}

ExpertFreedom freedom_of(const Submission& submission, const ExpertPlan& plan, const Scheme& scheme) {
  const Profile& profile = submission.profile;
  ExpertFreedom freedom{read_steps(plan), scheme != layer_spec(submission.test_case.problem).scheme};
  const auto open = [&](ProfileField field) { return freedom.own_scheme || profile.is_open(field); };
  freedom.gemm1_open = open(ProfileField::Gemm1);
  freedom.x_quant_open = open(ProfileField::XQuant) && !freedom.declared.x_by_sender;
  freedom.first =
      sum_model(profile.gemm1, freedom.gemm1_open, scheme, freedom.declared.x.active(), submission.arch);
  freedom.second = sum_model(profile.gemm2, open(ProfileField::Gemm2), scheme, freedom.declared.act.active(),
                             submission.arch);
  freedom.act = rounds_at(profile, RoundingPoint::Act);
  if (freedom.act == Rounds::Never && freedom.declared.round_act) freedom.act = Rounds::Always;
  return freedom;
}

std::vector<std::string> variants_to_try(bool open, const std::string& declared,
                                         const InputQuantizer& quantizer) {
  if (!open || !quantizer.active()) return {declared};
  return legal_quantizers(quantizer.quantization, quantizer.static_scale.has_value());
}

std::vector<std::string> variants_to_try(const std::optional<ExtraQuantization>& extra) {
  if (!extra) return {""};
  if (!extra->variant.empty()) return {extra->variant};
  return legal_quantizers(find_scheme(extra->scheme).activations, false);
}

InputQuantizer with_variant(InputQuantizer quantizer, const std::string& variant) {
  if (quantizer.active() && !variant.empty()) quantizer.variant = variant;
  return quantizer;
}

template <typename T>
std::vector<T> part_of(const std::vector<T>& values, int64_t first) {
  return {values.begin() + first, values.begin() + std::min(first + kMostRoutesAtATime, std::ssize(values))};
}

// Quantizers differ on what a NaN does to a scale.
Interval amax_of(std::span<const Interval> row) {
  Interval amax;
  for (const Interval& value : row)
    amax = larger_of(amax, value.finite() ? magnitude_of(value) : Interval::point(kUnbounded));
  return amax;
}

Rounds at_most_maybe(Rounds rounds) { return std::min(rounds, Rounds::Maybe); }

}  // namespace

BoundedLayer::BoundedLayer(const Submission& given)
    : submission(given),
      problem(given.test_case.problem),
      profile(given.profile),
      spec(layer_spec(problem)),
      steps(plan_layer(problem, profile)),
      dtype(*spec.scheme.dtype),
      routing(given.routing ? *given.routing : layer_routing(spec, problem)),
      x(problem.find("x")),
      routed_(freedom_of(given, steps.routed, spec.scheme)),
      shared_(freedom_of(given, steps.shared, spec.shared_scheme.value_or(spec.scheme))),
      routed_activation_(routed_.declared.activation, profile, *spec.scheme.dtype),
      shared_activation_(spec.shared_limit
                             ? ActivationInterval(shared_.declared.activation, profile, *spec.scheme.dtype)
                             : routed_activation_) {
  if (!steps.before_routes.empty()) bound_routed_inputs();
  if (steps.needs_tensor_amax(Half::First)) measure_inputs();
}

void BoundedLayer::bound_routed_inputs() {
  const bool needs_all = steps.needs_tensor_amax(Half::First) || needs_act_amax();
  const std::vector<int64_t> tokens = needs_all ? count_up(x.dim(0)) : compared_tokens(submission, x.dim(0));
  for (int64_t first = 0; first < std::ssize(tokens); first += kMostRoutesAtATime) {
    const std::vector<int64_t> part = part_of(tokens, first);
    Envelope envelope{{std::ssize(part), x.dim(1), 0}, std::vector<std::vector<Contribution>>(part.size())};
    std::ranges::transform(to_floats(x.gather(part)), envelope.rows.values.begin(), [](float value) {
      return std::isfinite(value) ? Uncertain{value} : Uncertain{.slack = kUnbounded};
    });
    bound_token_steps(*this, steps.before_routes, envelope);
    for (int64_t row = 0; row < std::ssize(part); ++row) {
      for (const Uncertain& v : envelope.rows[row]) {
        const auto radius = static_cast<float>(kNoiseReach * std::sqrt(v.variance) + v.slack);
        const Interval value = Interval::point(static_cast<float>(v.value)).widened(radius);
        routed_inputs_[part[row]].push_back(dtype.round(value, Rounds::Always));
      }
    }
  }
}

std::vector<Interval> BoundedLayer::input_of(int64_t token, bool routed) const {
  if (routed && !steps.before_routes.empty()) return routed_inputs_.at(token);
  std::vector<Interval> row(x.dim(1));
  std::ranges::transform(to_floats(x[token]), row.begin(),
                         [](float value) { return Interval::point(value); });
  return row;
}

void BoundedLayer::measure_inputs() {
  if (spec.rank_scales() == RankScales::Own) {
    rank_amax_.resize(scale_groups(spec));
    for (const ExpertRoutes& routes : plan(count_up(x.dim(0)))) {
      Interval& amax = rank_amax_[scale_group(spec, routes)];
      for (const int64_t token : routes.tokens)
        amax = larger_of(amax, amax_of(input_of(token, !routes.shared())));
    }
    return;
  }
  const auto ids = routing.ids.values<int32_t>();
  const auto weights = routing.weights.values<float>();
  for (int64_t token = 0; token < x.dim(0); ++token) {
    const Interval amax = amax_of(input_of(token, true));
    routed_amax_ = larger_of(routed_amax_, amax);
    x_amax_ = larger_of(x_amax_, amax_of(input_of(token, false)));
    for (int64_t route = token * spec.top_k; route < (token + 1) * spec.top_k; ++route) {
      if (ids[route] < 0 || ids[route] >= spec.experts) continue;
      for (const bool rounded : {false, true}) {
        const Interval weighted = amax * input_weight(weights[route], rounded);
        Interval& largest = weighted_x_amax_.at(rounded);
        largest = larger_of(largest, magnitude_of(dtype.round(weighted, Rounds::Always)));
      }
    }
  }
}

std::vector<QuantizerChoice> BoundedLayer::choices() const {
  const Rounds weight = rounds_at(profile, RoundingPoint::Weight);
  std::vector<bool> roundings{weight == Rounds::Always};
  if (steps.routed.weighs_input() && weight == Rounds::Maybe) roundings.push_back(true);
  const auto act_variants =
      variants_to_try(profile.is_open(ProfileField::ActQuant), profile.act_quant, routed_.declared.act);
  const auto shared_variants = variants_to_try(
      shared_.own_scheme, "", shared_.declared.x.active() ? shared_.declared.x : shared_.declared.act);
  const auto gemm1_variants = variants_to_try(profile.gemm1_quant);
  std::vector<QuantizerChoice> choices;
  const bool x_open =
      routed_.x_quant_open || (spec.shared_scheme && !shared_.own_scheme && shared_.x_quant_open);
  for (const std::string& x_quant : variants_to_try(x_open, profile.x_quant, routed_.declared.x)) {
    for (const std::string& act_quant : act_variants) {
      for (const bool rounded : roundings) {
        for (const std::string& shared : shared_variants) {
          for (const std::string& gemm1_quant : gemm1_variants)
            choices.push_back({x_quant, act_quant, rounded, shared, gemm1_quant});
        }
      }
    }
  }
  return choices;
}

InputQuantizer BoundedLayer::x_quantizer(const ExpertRoutes& routes, const QuantizerChoice& choice) const {
  if (freedom(routes).declared.x_by_sender) return freedom(routes).declared.x;
  return with_variant(freedom(routes).declared.x,
                      freedom(routes).own_scheme ? choice.shared_quant : choice.x_quant);
}

std::optional<InputQuantizer> BoundedLayer::gemm1_quantizer(const QuantizerChoice& choice) const {
  if (!profile.gemm1_quant) return std::nullopt;
  return input_quantizer(find_scheme(profile.gemm1_quant->scheme), choice.gemm1_quant);
}

InputQuantizer BoundedLayer::act_quantizer(const ExpertRoutes& routes, const QuantizerChoice& choice) const {
  return with_variant(freedom(routes).declared.act,
                      freedom(routes).own_scheme ? choice.shared_quant : choice.act_quant);
}

std::vector<ExpertRoutes> BoundedLayer::plan(std::span<const int64_t> tokens) const {
  std::vector<ExpertRoutes> parts;
  for (const ExpertRoutes& routes : steps.with_factors(plan_routes(spec, problem, routing, tokens))) {
    for (int64_t first = 0; first < routes.size(); first += kMostRoutesAtATime) {
      parts.push_back({routes.id, routes.local, part_of(routes.tokens, first), part_of(routes.slots, first),
                       part_of(routes.weights, first), routes.rank});
    }
  }
  return parts;
}

Expert BoundedLayer::expert(int64_t local) const {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto kept = experts_.find(local); kept != experts_.end()) return kept->second;
  }
  Expert loaded = load_expert(spec, problem, local);
  if (local != kSharedExpert || !shared_.own_scheme) {
    if (profile.gemm1.rounds_scales) loaded.w13 = with_rounded_scales(loaded.w13, *spec.scheme.dtype);
    if (profile.gemm2.rounds_scales) loaded.w2 = with_rounded_scales(loaded.w2, *spec.scheme.dtype);
  }
  const size_t bytes = loaded.w13.codes.bytes().size() + loaded.w2.codes.bytes().size();
  const std::scoped_lock lock(mutex_);
  if (kept_bytes_ + bytes <= kMostKeptBytes && experts_.emplace(local, loaded).second) kept_bytes_ += bytes;
  return loaded;
}

Interval BoundedLayer::weight(const ExpertRoutes& routes, int64_t route) const {
  const float value = routes.weights[route];
  float error = routes.shared() ? 0 : static_cast<float>(submission.weight_error) * std::fabs(value);
  if (is_separate(routes) && problem.find("shared_gate") && !profile.exact_shared_gate) {
    // The gate's logit may have been stored in dtype. Below 1, its own sum's error counts instead.
    const double logit = value > 0 && value < 1 ? portable_log(value / (1.0 - value)) : 0;
    const float logit_error = 2 * dtype.half_step(std::max(std::fabs(static_cast<float>(logit)), 1.0F));
    return dtype.round(Interval::point(value).widened(value * (1 - value) * logit_error + kFewUlps),
                       std::max(rounds_at(profile, RoundingPoint::Weight), Rounds::Maybe));
  }
  return dtype.round(Interval::point(value).widened(error), rounds_at(profile, RoundingPoint::Weight));
}

Interval BoundedLayer::input_weight(float weight, bool rounded) const {
  const float error = static_cast<float>(submission.weight_error) * std::fabs(weight);
  return dtype.round(Interval::point(weight).widened(error), rounded ? Rounds::Always : Rounds::Never);
}

std::vector<Interval> BoundedLayer::inputs(const ExpertRoutes& routes, const QuantizerChoice& choice) const {
  std::vector<Interval> rows;
  for (const int64_t token : routes.tokens) {
    const std::vector<Interval> row = input_of(token, !is_separate(routes));
    rows.reserve(routes.size() * row.size());
    rows.insert(rows.end(), row.begin(), row.end());
  }
  if (weight_on(routes) != WeightOn::Input) return rows;
  for (int64_t route = 0; route < routes.size(); ++route) {
    const Interval factor = input_weight(routes.weights[route], choice.weight_rounded);
    for (Interval& value : std::span(rows).subspan(route * spec.hidden, spec.hidden)) {
      value = dtype.round(value * factor, Rounds::Always);
    }
  }
  return rows;
}

Interval BoundedLayer::input_amax(const ExpertRoutes& routes, const QuantizerChoice& choice) const {
  if (!rank_amax_.empty()) return rank_amax_[scale_group(spec, routes)];
  if (is_separate(routes)) return x_amax_;
  if (!steps.routed.weighs_input()) return routed_amax_;
  return larger_of(weighted_x_amax_.at(choice.weight_rounded), spec.shared_fused ? x_amax_ : Interval());
}

EpilogueRounds BoundedLayer::epilogue_rounds(RoundingPoint result, bool has_bias, bool has_weight) const {
  const Rounds rounds = rounds_at(profile, result);
  const Rounds bias = has_bias ? rounds_at(profile, RoundingPoint::Bias) : Rounds::Never;
  if (!has_bias && !has_weight) return {.after_bias = rounds};
  if (profile.is_open(ProfileField::Epilogue)) {
    return {has_bias ? at_most_maybe(rounds) : Rounds::Never, at_most_maybe(std::max(rounds, bias)),
            has_weight ? at_most_maybe(rounds) : Rounds::Never};
  }
  const bool takes_weight = routed_.declared.first.takes_router_weight();
  if (has_weight && takes_weight) return {.after_weight = rounds};
  if (!has_bias || takes_weight || std::ranges::count(profile.epilogue, EpilogueStep::Bias) > 0) {
    return {.after_bias = rounds};
  }
  return {.before_bias = rounds, .after_bias = bias};
}

}  // namespace moecheck
