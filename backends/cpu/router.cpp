#include "router.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "host.h"
#include "parts.h"

namespace cpu_backend {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

void softmax(std::span<float> values) {
  const float largest = std::ranges::max(values);
  float sum = 0;
  for (float& value : values) {
    value = std::exp(value - largest);
    sum += value;
  }
  for (float& value : values) value /= sum;
}

// Returns the first of the largest values, and marks it as taken with NaN. Not all may be taken.
int32_t take_largest(std::span<float> values) {
  int32_t best = -1;
  for (int32_t i = 0; i < std::ssize(values); ++i) {
    if (!std::isnan(values[i]) && (best < 0 || values[i] > values[best])) best = i;
  }
  values[best] = std::numeric_limits<float>::quiet_NaN();
  return best;
}

// Takes the experts in turn, each out of the running after its turn. `ids` are best first.
void mix_sparsely(std::span<float> logits, std::span<const int32_t> ids, float jitter,
                  std::span<float> weights) {
  for (size_t slot = 0; slot < ids.size(); ++slot) {
    const float best = logits[ids[slot]];
    float sum = 0;
    for (const float logit : logits) {
      if (!((best - logit) / std::max(std::abs(logit), best) > 2 * jitter)) sum += std::exp(logit - best);
    }
    weights[slot] = 1 / sum;
    logits[ids[slot]] = kLowest;
  }
}

float lowest_if_nan(float value) { return std::isnan(value) ? kLowest : value; }

}  // namespace

float sigmoid(float value) { return 1 / (1 + std::exp(-value)); }

Router::Router(const Call& call)
    : call_(call),
      top_k_(moecheck_int(&call, "routing.top_k", moecheck_int(&call, "top_k", 1))),
      score_(static_cast<Score>(
          choice(call, "routing.score", {"softmax", "none", "sigmoid", "sqrt_softplus", "sparsemixer"}))),
      post_(static_cast<Post>(choice(call, "routing.post", {"none", "softmax", "sigmoid", "sum"}))),
      nan_to_zero_(choice(call, "routing.nan", {"keep", "zero"}) == 1),
      best_two_(choice(call, "routing.group_score", {"top2", "max"}) == 0),
      mask_with_zero_(choice(call, "routing.mask", {"-inf", "zero"}) == 1),
      groups_(moecheck_int(&call, "routing.n_group", 1)),
      kept_groups_(moecheck_int(&call, "routing.topk_group", 1)),
      eps_(static_cast<float>(moecheck_real(&call, "routing.eps", 0))),
      scale_(static_cast<float>(moecheck_real(&call, "routing.scale", 1))),
      logits_type_(float_parameter(call, "routing.logits_dtype", Type::F32)),
      score_type_(float_parameter(call, "routing.score_dtype", Type::F32)),
      bias_type_(float_parameter(call, "routing.bias_dtype", Type::F32)),
      weight_type_(float_parameter(call, "routing.weight_dtype", Type::F32)) {}

Rows Router::logits() const {
  if (const DLTensor* given = moecheck_input(&call_, "logits")) return load_rows(*given);
  const Rows x = load_rows(required_input(call_, "x"));
  Rows result = project(x, Operand(call_, "router_weight", {}, x.width));
  const std::vector<float> bias = load_all(moecheck_input(&call_, "router_bias"));
  for (size_t i = 0; i < result.values.size() && !bias.empty(); ++i)
    result.values[i] += bias[i % bias.size()];
  round_each(logits_type_, result.values);
  return result;
}

void Router::score(std::span<float> values) const {
  if (score_ == Score::Softmax) softmax(values);
  for (float& value : values) {
    if (score_ == Score::Sigmoid) value = sigmoid(value);
    if (score_ == Score::SqrtSoftplus) value = std::sqrt(value > 20 ? value : std::log1p(std::exp(value)));
    value = nearest(score_type_, value);
    if (nan_to_zero_ && !std::isfinite(value)) value = 0;
  }
}

void Router::mask_groups(std::span<float> values) const {
  const int64_t size = std::ssize(values) / groups_;
  std::vector<float> group_scores(groups_);
  for (int64_t group = 0; group < groups_; ++group) {
    float first = kLowest;
    float second = kLowest;
    for (const float value : values.subspan(group * size, size)) {
      second = std::max(second, std::min(first, value));
      first = std::max(first, value);
    }
    group_scores[group] = lowest_if_nan(best_two_ ? first + second : first);
  }
  for (int64_t kept = 0; kept < kept_groups_; ++kept) take_largest(group_scores);
  for (int64_t group = 0; group < groups_; ++group) {
    if (std::isnan(group_scores[group])) continue;
    std::ranges::fill(values.subspan(group * size, size), mask_with_zero_ ? 0 : kLowest);
  }
}

void Router::select(std::span<const float> scores, std::span<const float> bias,
                    std::span<int32_t> ids) const {
  std::vector<float> values(scores.size());
  for (size_t e = 0; e < values.size(); ++e)
    values[e] = lowest_if_nan(scores[e] + (bias.empty() ? 0 : bias[e]));
  if (groups_ > 1) mask_groups(values);
  for (int32_t& id : ids) id = take_largest(values);
}

void Router::look_up(int64_t token, int64_t experts, std::span<int32_t> ids) const {
  const DLTensor& table = required_input(call_, "tid2eid");
  const int64_t row = load_integer(required_input(call_, "input_ids"), token);
  if (row < 0 || row >= table.shape[0]) throw std::runtime_error("an input id lies outside tid2eid");
  for (int64_t slot = 0; slot < top_k_; ++slot) {
    const int64_t id = load_integer(table, row, slot);
    if (id < 0 || id >= experts) throw std::runtime_error("tid2eid names an expert that does not exist");
    ids[slot] = static_cast<int32_t>(id);
  }
}

void Router::normalize(std::span<float> weights) const {
  if (post_ == Post::Softmax) softmax(weights);
  const float sum = nearest(score_type_, std::accumulate(weights.begin(), weights.end(), 0.0F)) + eps_;
  for (float& weight : weights) {
    if (post_ == Post::Sigmoid) weight = sigmoid(weight);
    if (post_ == Post::Sum) weight /= sum;
    weight = nearest(score_type_, nearest(score_type_, weight) * scale_);
  }
}

Choices Router::run() const {
  Rows scores = logits();
  store_values(moecheck_output(&call_, "logits"), 0, scores.values);
  std::vector<float> bias = load_all(moecheck_input(&call_, "bias"));
  round_each(bias_type_, bias);
  const std::vector<float> expert_scales = load_all(moecheck_input(&call_, "expert_scale"));
  const bool hashed = moecheck_input(&call_, "tid2eid") != nullptr;
  const int64_t slots = top_k_ + moecheck_int(&call_, "routing.n_shared", 0);
  const auto shared_weight = static_cast<float>(moecheck_real(&call_, "routing.shared_weight", 1));
  const int64_t tokens = std::min(scores.count, moecheck_int(&call_, "routing.valid_tokens", scores.count));

  Choices choices{slots, std::vector<int32_t>(scores.count * slots, -1),
                  std::vector<float>(scores.count * slots)};
  for_each_row(tokens, scores.width, [&](int64_t token) {
    const std::span<int32_t> ids = std::span(choices.ids).subspan(token * slots, slots);
    const std::span<float> weights = std::span(choices.weights).subspan(token * slots, slots);
    score(scores[token]);
    if (hashed) {
      look_up(token, scores.width, ids);
    } else {
      select(scores[token], bias, ids.first(top_k_));
    }
    for (int64_t slot = 0; slot < slots; ++slot) {
      if (slot >= top_k_) ids[slot] = static_cast<int32_t>(scores.width + slot - top_k_);
      weights[slot] = slot < top_k_ ? scores[token][ids[slot]] : shared_weight;
    }
    if (score_ == Score::SparseMixer) mix_sparsely(scores[token], ids.first(top_k_), eps_, weights);
    normalize(weights.first(top_k_));
    for (int64_t slot = 0; slot < top_k_ && !expert_scales.empty(); ++slot)
      weights[slot] *= expert_scales[ids[slot]];
    round_each(weight_type_, weights);
  });

  if (const DLTensor* ids = moecheck_output(&call_, "topk_ids")) {
    if (ids->dtype.bits == 64) {
      std::ranges::copy(choices.ids, static_cast<int64_t*>(ids->data));
    } else {
      std::ranges::copy(choices.ids, static_cast<int32_t*>(ids->data));
    }
  }
  store_values(moecheck_output(&call_, "topk_weights"), 0, choices.weights);
  return choices;
}

}  // namespace cpu_backend
