#include "harness/identify/expert_steps.h"

#include <algorithm>

#include "reference/formats/convert.h"
#include "reference/layer/expert_pass.h"

namespace moecheck {
namespace {

// Each part ends where its last stage is stored.
std::vector<RouteStep> steps_of(ExpertStep part, const ExpertPlan& plan) {
  std::array<std::vector<RouteStep>, kExpertSteps.size()> parts;
  size_t current = 0;
  for (const RouteStep& next : plan.steps) {
    parts.at(current).push_back(next);
    const auto* store = std::get_if<step::Store>(&next);
    if (store != nullptr && (store->stage == Stage::Gemm1 || store->stage == Stage::Act)) ++current;
  }
  return parts.at(static_cast<size_t>(part));
}

void remove_rounding(RouteStep& next) {
  if (auto* gemm = std::get_if<step::Multiply>(&next))
    gemm->projection.round_result = gemm->projection.round_bias = false;
  if (auto* activate = std::get_if<step::Activate>(&next))
    activate->arithmetic.round_function = activate->arithmetic.round_steps = false;
  if (auto* weigh = std::get_if<step::WeighAct>(&next)) weigh->rounds_first = false;
  if (auto* store = std::get_if<step::Store>(&next)) store->rounds = false;
}

// Keeps `count` rows, from as near `first` as their scales allow.
void keep_rows(Matrix& weights, std::vector<float>& bias, int64_t first, int64_t count) {
  first -= first % weights.block_rows;
  const int64_t end = std::min(first + count, weights.rows);
  weights = slice_rows(weights, first, end);
  if (!bias.empty()) bias = {bias.begin() + first, bias.begin() + end};
}

}  // namespace

bool same_step(ExpertStep step, const Profile& one, const Profile& other) {
  if (step == ExpertStep::Activation)
    return one.act_math == other.act_math && one.gemm1_quant == other.gemm1_quant;
  if (one.epilogue != other.epilogue) return false;
  return step == ExpertStep::First ? one.x_quant == other.x_quant && one.gemm1 == other.gemm1
                                   : one.act_quant == other.act_quant && one.gemm2 == other.gemm2;
}

ExpertSteps::ExpertSteps(const ProbeLayer& layer, const Probe& probe)
    : problem_(layer.models(with_token(probe, 0)).front()),
      spec_(layer_spec(problem_)),
      expert_(load_expert(spec_, problem_, 0)) {
  for (const ProbeToken& token : probe.tokens) {
    x_.insert(x_.end(), token.x.begin(), token.x.end());
    weights_.push_back(token.routes.back().weight);
  }
}

ExpertSteps::ExpertSteps(Problem problem)
    : problem_(std::move(problem)),
      spec_(layer_spec(problem_)),
      expert_(load_expert(spec_, problem_, to_integers(problem_.find("topk_ids")[0]).back())),
      x_(to_floats(problem_.find("x")[0])),
      weights_{to_floats(problem_.find("topk_weights")[0]).back()} {}

void ExpertSteps::keep_few_columns() {
  constexpr int64_t kColumns = 32;
  // Probes that cancel in GEMM1 do so in u.
  keep_rows(expert_.w13, expert_.b13, expert_.w13.rows - spec_.intermediate, kColumns);
  keep_rows(expert_.w2, expert_.b2, 0, kColumns);
}

std::vector<float> ExpertSteps::run(ExpertStep step, const Profile& profile, const std::vector<float>& input,
                                    StepResult result) const {
  // A route alone is the whole output, which is rounded and goes nowhere else.
  Profile alone = profile;
  alone.round.insert(RoundingPoint::Weighted);
  alone.route_quant.reset();
  std::vector<RouteStep> steps = steps_of(step, plan_layer(problem_, alone).routed);
  if (result == StepResult::Bare) std::ranges::for_each(steps, remove_rounding);
  const ExpertRoutes routes{.tokens = std::vector<int64_t>(weights_.size()),
                            .weights = route_weights(profile, *spec_.scheme.dtype, weights_)};
  const LayerOptions plain;
  return ExpertPass(spec_, routes, expert_, plain).run(steps, input);
}

}  // namespace moecheck
