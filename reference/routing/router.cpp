#include "reference/routing/router.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/functions/elementary.h"
#include "reference/ops/problem.h"
#include "reference/routing/router_inputs.h"

namespace moecheck {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// This works in double, so that each result is rounded once. A NaN or +inf, or nothing but -inf, makes the
// row NaN.
void softmax(std::span<float> values) {
  const double largest = std::ranges::max(values);
  std::vector<double> powers;
  powers.reserve(values.size());
  for (const float value : values) powers.push_back(portable_exp(value - largest));
  const double sum = std::accumulate(powers.begin(), powers.end(), 0.0);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(powers[i] / sum);
}

std::vector<float> scores_of(const Router& router, std::span<const float> logits) {
  std::vector<float> scores(logits.begin(), logits.end());
  if (router.score == Score::Softmax) softmax(scores);
  if (router.score == Score::Sigmoid) std::ranges::transform(scores, scores.begin(), exact_sigmoid);
  if (router.score == Score::SqrtSoftplus)
    std::ranges::transform(scores, scores.begin(), exact_sqrt_softplus);
  round_all(*router.score_dtype, scores);
  if (router.zero_nonfinite_scores) {
    std::ranges::replace_if(scores, [](float score) { return !std::isfinite(score); }, 0.0F);
  }
  return scores;
}

// The indices of the `count` largest values, best first. Ties go to the lower index; NaN counts as -inf.
std::vector<int64_t> best_indices(std::span<const float> values, int64_t count) {
  const auto key = [&](int64_t i) { return std::isnan(values[i]) ? kMinusInfinity : values[i]; };
  std::vector<int64_t> order = count_up(values.size());
  std::partial_sort(order.begin(), order.begin() + count, order.end(),
                    [&](int64_t a, int64_t b) { return key(a) > key(b) || (key(a) == key(b) && a < b); });
  order.resize(count);
  return order;
}

void mask_weak_groups(const Router& router, std::span<float> choice) {
  const size_t size = choice.size() / router.n_group;
  const auto group = [&](int64_t index) { return choice.subspan(index * size, size); };
  std::vector<float> group_scores(router.n_group);
  for (int64_t g = 0; g < router.n_group; ++g) {
    for (const int64_t best : best_indices(group(g), router.group_score == GroupScore::Top2 ? 2 : 1)) {
      group_scores[g] += group(g)[best];
    }
  }
  const std::vector<int64_t> ranking = best_indices(group_scores, router.n_group);
  for (const int64_t dropped : std::span(ranking).subspan(router.topk_group)) {
    std::ranges::fill(group(dropped), router.mask == GroupMask::Zero ? 0.0F : kMinusInfinity);
  }
}

std::vector<int64_t> choose_experts(const Router& router, std::vector<float> choice,
                                    std::span<const float> bias) {
  for (size_t e = 0; e < bias.size(); ++e) choice[e] += bias[e];
  if (router.n_group > 1) mask_weak_groups(router, choice);
  return best_indices(choice, router.top_k);
}

// The softmax of a chosen expert's logit among those that are close to it, without the experts chosen before
// it.
float sparse_mixer_weight(std::span<const float> logits, std::span<const int32_t> ids, int64_t slot,
                          float jitter) {
  const float own = logits[ids[slot]];
  std::vector<float> rivals(logits.begin(), logits.end());
  for (float& logit : rivals) {
    if ((own - logit) / std::max(std::fabs(logit), own) > 2 * jitter) logit = kMinusInfinity;
  }
  for (int64_t other = 0; other < std::ssize(ids); ++other) {
    if (logits[ids[other]] > own || (logits[ids[other]] == own && other < slot))
      rivals[ids[other]] = kMinusInfinity;
  }
  softmax(rivals);
  return rivals[ids[slot]];
}

// From the chosen experts' scores to their weights, in place.
void weigh(const Router& router, std::span<float> weights) {
  const Format& narrow = *router.score_dtype;
  if (router.post == Normalization::Softmax) softmax(weights);
  if (router.post == Normalization::Sigmoid) std::ranges::transform(weights, weights.begin(), exact_sigmoid);
  if (router.post == Normalization::Sum) {
    const float sum = round_to(narrow, std::accumulate(weights.begin(), weights.end(), 0.0)) + router.eps;
    for (float& weight : weights) weight /= sum;
  }
  for (float& weight : weights) weight = round_to(narrow, round_to(narrow, weight) * router.scale);
}

}  // namespace

Routing route(const Router& router, const Tensor& logits, const Problem& problem) {
  if (logits.rank() != 2) refuse("logits have shape {}, not [tokens,experts]", to_string(logits.shape()));
  const int64_t tokens = logits.dim(0);
  const int64_t experts = logits.dim(1);
  check_router(router, experts);
  const std::vector<float> bias = selection_bias(router, problem, experts);
  const std::vector<float> scales = expert_scales(problem, experts);
  const auto hashed = hashed_ids(router, problem, tokens, experts);

  const int64_t slots = router.top_k + router.n_shared;
  Routing routing{Tensor(DType::I32, {tokens, slots}), Tensor(DType::F32, {tokens, slots})};
  std::ranges::fill(routing.ids.mutable_values<int32_t>(), -1);
  parallel_for(routed_tokens(router, tokens), [&](int64_t token) {
    const auto ids = routing.ids.mutable_values<int32_t>().subspan(token * slots, slots);
    const auto weights = routing.weights.mutable_values<float>().subspan(token * slots, slots);
    const std::vector<float> scores = scores_of(router, to_floats(logits[token]));
    if (hashed) {
      std::ranges::copy(std::span(*hashed).subspan(token * router.top_k, router.top_k), ids.begin());
    } else {
      std::ranges::copy(choose_experts(router, scores, bias), ids.begin());
    }
    for (int64_t slot = 0; slot < router.top_k; ++slot) {
      weights[slot] = router.score == Score::SparseMixer
                          ? sparse_mixer_weight(scores, ids.first(router.top_k), slot, router.eps)
                          : scores[ids[slot]];
    }
    weigh(router, weights.first(router.top_k));
    for (int64_t slot = 0; slot < router.top_k && !scales.empty(); ++slot) weights[slot] *= scales[ids[slot]];

    std::iota(ids.begin() + router.top_k, ids.end(), static_cast<int32_t>(experts));
    std::ranges::fill(weights.subspan(router.top_k), router.shared_weight);
    round_all(*router.weight_dtype, weights);
  });
  return routing;
}

}  // namespace moecheck
