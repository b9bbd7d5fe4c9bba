#include <cmath>

#include "backends/faulty/faults/tables.h"
#include "reference/routing/router_inputs.h"

namespace moecheck::faulty {
namespace {

// From this many tokens on, a router takes its kernel for prefill.
constexpr int64_t kPrefillTokens = 4096;

bool chooses(const Call& call) { return call.router && !call.has("tid2eid"); }
bool is_biased(const Call& call) { return chooses(call) && call.has("bias"); }
bool is_grouped(const Call& call) { return chooses(call) && call.router->topk_group < call.router->n_group; }

Routing route_with_cancelled_scores(const Call& call, const Tensor& logits) {
  const Router& router = *call.router;
  Router scoring = router;
  scoring.post = Normalization::None;
  scoring.scale = 1;
  scoring.weight_dtype = &kF32;
  const Routing chosen = route(scoring, logits, call.problem);
  const std::vector<float> bias = selection_bias(router, call.problem, logits.dim(1));

  // This one takes a token's K scores as they are, and only weighs them.
  Router weighing = router;
  weighing.score = Score::None;
  weighing.n_group = weighing.topk_group = 1;
  weighing.n_shared = 0;
  Routing routing = route(router, logits, call.problem);
  for (int64_t token = 0; token < routed_tokens(router, call.tokens); ++token) {
    std::vector<float> scores(router.top_k);
    for (int64_t slot = 0; slot < router.top_k; ++slot) {
      const float offset = bias[chosen.ids[token].values<int32_t>()[slot]];
      scores[slot] = (chosen.weights[token].values<float>()[slot] + offset) - offset;
    }
    const Routing ranked = route(weighing, f32_tensor({1, router.top_k}, scores), {});
    const std::span<float> weights = routing.weights[token].mutable_values<float>();
    for (int64_t rank = 0; rank < router.top_k; ++rank)
      weights[ranked.ids.values<int32_t>()[rank]] = ranked.weights.values<float>()[rank];
  }
  return routing;
}

Routing route_with_early_bias(const Call& call, const Tensor& logits) {
  const std::vector<float> bias = selection_bias(*call.router, call.problem, logits.dim(1));
  std::vector<float> biased = to_floats(logits);
  for (size_t i = 0; i < biased.size(); ++i) biased[i] += bias[i % bias.size()];
  return route(*call.router, f32_tensor(logits.shape(), biased), call.problem);
}

// The weights stay right, and nothing crashes: only the ids show it.
Routing route_nan_rows_to_first(const Call& call, const Tensor& logits) {
  Routing routing = route(*call.router, logits, call.problem);
  for (int64_t token = 0; token < routed_tokens(*call.router, call.tokens); ++token) {
    if (std::ranges::any_of(to_floats(logits[token]), [](float logit) { return std::isnan(logit); }))
      std::ranges::fill(routing.ids[token].mutable_values<int32_t>().first(call.router->top_k), 0);
  }
  return routing;
}

}  // namespace

std::vector<Fault> routing_faults() {
  return {
      // https://github.com/sgl-project/sglang/pull/3705
      {.name = "group-mask-zero",
       .description = "experts of dropped groups score 0, not -inf, and still compete",
       .applies = [](const Call& c) { return is_grouped(c) && c.router->mask == GroupMask::MinusInfinity; },
       .configure = [](Call& c) { c.router->mask = GroupMask::Zero; }},
      // https://github.com/vllm-project/vllm/pull/13474
      {.name = "group-score-max",
       .description = "groups are ranked by their largest score, not by the sum of the two largest",
       .applies = [](const Call& c) { return is_grouped(c) && c.router->group_score == GroupScore::Top2; },
       .configure = [](Call& c) { c.router->group_score = GroupScore::Max; }},
      // https://github.com/flashinfer-ai/flashinfer/pull/3875
      {.name = "bias-subtract-cancel",
       .description = "a weight is recovered as (score + bias) - bias, which loses small scores",
       .applies = [](const Call& c) { return is_biased(c) && c.router->score == Score::Sigmoid; },
       .route = route_with_cancelled_scores},
      // https://github.com/flashinfer-ai/flashinfer/pull/3803
      {.name = "renorm-zero-sum",
       .description = "weights are divided by their sum with no epsilon, so zeros give NaN",
       .applies =
           [](const Call& c) {
             return c.router && c.router->post == Normalization::Sum && c.router->eps > 0;
           },
       .configure = [](Call& c) { c.router->eps = 0; }},
      // https://github.com/sgl-project/sglang/pull/31213
      {.name = "route-bias-bf16",
       .description = "the routing bias is rounded to bf16",
       .applies = [](const Call& c) { return is_biased(c) && c.router->bias_dtype == &kF32; },
       .configure = [](Call& c) { c.router->bias_dtype = &kBf16; }},
      // https://github.com/ROCm/aiter/pull/4247
      {.name = "softmax-bias-early",
       .description = "in large batches the routing bias is added before the softmax too",
       .applies =
           [](const Call& c) {
             return is_biased(c) && c.router->score == Score::Softmax && c.tokens >= kPrefillTokens;
           },
       .route = route_with_early_bias},
      // https://github.com/vllm-project/vllm/pull/39391
      {.name = "nan-row-duplicate-ids",
       .description = "a token with NaN scores gets expert 0 in every slot",
       .applies =
           [](const Call& c) {
             return chooses(c) && c.router->score == Score::Softmax && c.router->top_k > 1;
           },
       .route = route_nan_rows_to_first},
      // https://github.com/flashinfer-ai/flashinfer/pull/4713
      {.name = "logits-stride-ignored",
       .description = "the row stride of the logits is ignored",
       .applies = [](const Call& c) { return static_cast<bool>(c.surroundings.unstrided_logits); },
       .configure = [](Call& c) { c.problem.inputs["logits"] = c.surroundings.unstrided_logits; },
       .repeatable = false},
  };
}

}  // namespace moecheck::faulty
