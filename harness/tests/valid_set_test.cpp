// Tests the tester: legal routers must pass, and each known fault must fail.
#include "harness/verdicts/routing/valid_set.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>
#include <random>

#include "reference/formats/convert.h"
#include "reference/routing/named_routers.h"

namespace moecheck {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr int64_t kTokens = 48;
constexpr int64_t kExperts = 64;

// Roughly normal, and the same on every machine.
Tensor noise(const Format& format, Shape shape, float mean, float spread, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<float> values(element_count(shape));
  for (float& value : values) {
    value = mean;
    for (int term = 0; term < 3; ++term) value += spread * (static_cast<float>(random() >> 8) * 0x1p-23F - 1);
  }
  return encode_all(format, std::move(shape), values);
}

Tensor floats(Shape shape, const std::vector<float>& values) { return f32_tensor(std::move(shape), values); }
Tensor ints(Shape shape, const std::vector<int32_t>& values) {
  return Tensor::from_values(DType::I32, std::move(shape), values);
}

Problem with_logits(const Tensor& logits, const Tensor& bias = {}) {
  Problem problem{.inputs = {{"logits", logits}}};
  if (bias) problem.weights["bias"] = bias;
  return problem;
}

Problem biased(float logit_mean, float bias_mean, float bias_spread) {
  return with_logits(noise(kF32, {kTokens, kExperts}, logit_mean, 1, 1),
                     noise(kF32, {kExperts}, bias_mean, bias_spread, 2));
}

TensorMap outputs_of(const Routing& routing) {
  return {{"topk_ids", routing.ids}, {"topk_weights", routing.weights}};
}

TensorMap routed(const Router& router, const Problem& problem) {
  return outputs_of(route(router, router_logits(router, problem), problem));
}

Judgement judge(const Problem& problem, const Router& router, const TensorMap& outputs) {
  return judge_routing(problem, router, outputs, open_profile());
}

// The stage that failed, or "pass".
std::string outcome(const Problem& problem, const Router& router, const TensorMap& outputs) {
  const Judgement judgement = judge(problem, router, outputs);
  return judgement.status() == Status::Pass ? "pass" : judgement.mismatch.value().stage;
}

// Routes on scores that the test computes its own way: score(logits of the token, expert).
TensorMap routed_by(Router router, const Problem& problem,
                    const std::function<float(std::span<const float>, int64_t)>& score) {
  const Tensor logits = router_logits(router, problem);
  std::vector<float> scores(logits.size());
  for (int64_t i = 0; i < logits.size(); ++i) {
    scores[i] = score(logits[i / logits.dim(1)].values<float>(), i % logits.dim(1));
  }
  router.score = Score::None;
  return outputs_of(route(router, floats(logits.shape(), scores), problem));
}

// As GPUs do it, and two ulps off in either direction.
float fast_exp(float value) {
  const float power = std::exp2(value * std::numbers::log2e_v<float>);
  return power * (1 + (std::bit_cast<uint32_t>(value) % 2 == 0 ? 0x1p-22F : -0x1p-22F));
}

float fast_score(Score score, std::span<const float> logits, int64_t expert) {
  const float logit = logits[expert];
  if (score == Score::None) return logit;
  if (score == Score::Sigmoid) return 1 / (1 + fast_exp(-logit));
  if (score == Score::SqrtSoftplus) return std::sqrt(logit > 20 ? logit : std::log1p(fast_exp(logit)));
  const float largest = std::ranges::max(logits);
  float sum = 0;
  for (const float other : logits) sum += fast_exp(other - largest);
  return fast_exp(logit - largest) * (1 / sum);
}

// Each expert in turn takes a softmax over the logits that are left and near the largest.
TensorMap sparsely_mixed(const Router& router, const Problem& problem) {
  const Tensor all = router_logits(router, problem);
  std::vector<int32_t> ids;
  std::vector<float> weights;
  for (int64_t token = 0; token < all.dim(0); ++token) {
    std::vector<float> left = to_floats(all[token]);
    for (int64_t slot = 0; slot < router.top_k; ++slot) {
      const auto best = std::ranges::max_element(left);
      float sum = 0;
      for (const float logit : left) {
        if ((*best - logit) / std::max(std::abs(logit), *best) <= 2 * router.eps)
          sum += fast_exp(logit - *best);
      }
      ids.push_back(static_cast<int32_t>(best - left.begin()));
      weights.push_back(1 / sum);
      *best = -std::numeric_limits<float>::infinity();
    }
  }
  const Shape shape{all.dim(0), router.top_k};
  return {{"topk_ids", ints(shape, ids)}, {"topk_weights", floats(shape, weights)}};
}

const Router& deepseek() { return find_router("deepseek-v3").router; }

TEST(ValidSet, PassesEveryRouterWithAFastExp) {
  for (const NamedRouter& named : named_routers()) {
    for (const float spread : {1e-6F, 1.0F, 30.0F}) {
      const Problem problem =
          with_logits(noise(spread == 1 ? kBf16 : kF32, {8, kExperts}, 0.5F, spread, 3),
                      named.bias ? noise(kF32, {kExperts}, 3, spread / 100, 4) : Tensor());
      const TensorMap fast =
          named.router.score == Score::SparseMixer
              ? sparsely_mixed(named.router, problem)
              : routed_by(named.router, problem, std::bind_front(fast_score, named.router.score));
      EXPECT_EQ(judge(problem, named.router, fast).outcome.message(), "") << named.name << " " << spread;
      EXPECT_EQ(judge(problem, named.router, routed(named.router, problem)).outcome.message(), "")
          << named.name;
    }
  }
}

TEST(ValidSet, PassesCancellingFormsOnModerateLogits) {
  const Problem problem = biased(-7, 0, 0.1F);
  const auto by_tanh = [](auto logits, int64_t e) { return 0.5F * std::tanh(0.5F * logits[e]) + 0.5F; };
  EXPECT_EQ(outcome(problem, deepseek(), routed_by(deepseek(), problem, by_tanh)), "pass");
  const Router& v4 = find_router("deepseek-v4").router;
  const auto by_log = [](auto logits, int64_t e) { return std::sqrt(std::log(1 + std::exp(logits[e]))); };
  EXPECT_EQ(outcome(problem, v4, routed_by(v4, problem, by_log)), "pass");
}

TEST(ValidSet, PassesWeightsInTheLayersDtypeAndAnySlotOrder) {
  const Problem problem = biased(0, 0, 0.1F);
  Router rounding = deepseek();
  rounding.weight_dtype = &kBf16;
  TensorMap outputs = routed(rounding, problem);
  std::ranges::reverse(outputs["topk_ids"][0].mutable_values<int32_t>());
  EXPECT_EQ(outcome(problem, deepseek(), outputs), "topk_weights");
  std::ranges::reverse(outputs["topk_weights"][0].mutable_values<float>());
  EXPECT_EQ(outcome(problem, deepseek(), outputs), "pass");
}

TEST(ValidSet, PassesARouterGemmInFp32AndItsRounding) {
  constexpr int64_t kHidden = 1024;
  const Router& router = find_router("gpt-oss").router;
  const Problem problem = make_problem({}, {{"x", noise(kBf16, {16, kHidden}, 0.3F, 1, 5)},
                                            {"router_weight", noise(kBf16, {16, kHidden}, 0.01F, 0.03F, 6)},
                                            {"router_bias", noise(kF32, {16}, 0, 1, 7)}});
  const std::vector<float> x = to_floats(problem.find("x"));
  const std::vector<float> weight = to_floats(problem.find("router_weight"));
  std::vector<float> logits(256);
  for (int64_t i = 0; i < 256; ++i) {
    logits[i] =
        std::inner_product(&x[i / 16 * kHidden], x.data() + (i / 16 + 1) * kHidden, &weight[i % 16 * kHidden],
                           problem.find("router_bias").values<float>()[i % 16]);
  }
  for (const Format* format : {&kF32, &kBf16}) {
    round_all(*format, logits);
    TensorMap outputs = routed(router, with_logits(floats({16, 16}, logits)));
    outputs["logits"] = floats({16, 16}, logits);
    EXPECT_EQ(judge(problem, router, outputs).outcome.message(), "");
    outputs["logits"].mutable_values<float>()[17] += 0.25F;
    EXPECT_EQ(outcome(problem, router, outputs), "logits");
  }
  Problem unbiased = problem;
  unbiased.weights.erase("router_bias");
  EXPECT_EQ(outcome(problem, router, routed(router, unbiased)), "topk_ids");
}

TEST(ValidSet, CatchesTheWrongMaskOrGroupScore) {
  const Problem problem = biased(0, -2, 0.1F);
  Router zero_mask = deepseek();
  zero_mask.mask = GroupMask::Zero;
  Router by_max = deepseek();
  by_max.group_score = GroupScore::Max;
  for (const Router& other : {zero_mask, by_max}) {
    EXPECT_EQ(outcome(problem, deepseek(), routed(other, problem)), "topk_ids");
    EXPECT_EQ(outcome(problem, other, routed(deepseek(), problem)), "topk_ids");
    EXPECT_EQ(outcome(problem, other, routed(other, problem)), "pass");
  }
}

TEST(ValidSet, CatchesAWeightRecoveredBySubtractingTheBias) {
  const Problem problem = biased(-17, 12, 0.1F);
  const auto recovered = [](auto logits, int64_t e) { return (1 / (1 + std::exp(-logits[e])) + 12) - 12; };
  EXPECT_EQ(outcome(problem, deepseek(), routed_by(deepseek(), problem, recovered)), "topk_weights");
}

TEST(ValidSet, CatchesZeroOverZeroOnlyWhereTheRouterHasAnEps) {
  const Problem problem = biased(-110, 0, 0.1F);
  Router without_eps = deepseek();
  without_eps.eps = 0;
  EXPECT_EQ(outcome(problem, deepseek(), routed(without_eps, problem)), "topk_weights");
  EXPECT_EQ(outcome(problem, without_eps, routed(without_eps, problem)), "pass");
  EXPECT_EQ(outcome(problem, deepseek(), routed(deepseek(), problem)), "pass");
}

TEST(ValidSet, ABf16BiasMustBeDeclared) {
  const Problem problem = biased(0, 7, 0.01F);
  Router casting = deepseek();
  casting.bias_dtype = &kBf16;
  const TensorMap outputs = routed(casting, problem);
  EXPECT_THAT(judge(problem, deepseek(), outputs).outcome.message(), HasSubstr("declare bias_dtype bf16"));
  EXPECT_EQ(judge_routing(problem, deepseek(), outputs, {.bias_bf16 = true}).status(), Status::Pass);
}

TEST(ValidSet, CatchesABiasInsideTheSoftmax) {
  const Problem problem = with_logits(floats({1, 2}, {0, 0}), floats({2}, {1, 0}));
  const Judgement judgement = judge(problem, {}, routed({}, with_logits(floats({1, 2}, {1, 0}))));
  EXPECT_THAT(judgement.outcome.message(), HasSubstr("expert 0's weight is 0.731"));
  EXPECT_THAT(to_floats(judgement.mismatch.value().expected), ElementsAre(0.5F));
}

TEST(ValidSet, CatchesAnIgnoredStrideAndWrongWeights) {
  const Problem problem = biased(0, 0, 0.1F);
  std::vector<float> shifted = to_floats(problem.find("logits"));
  std::rotate(shifted.begin() + kExperts, shifted.begin() + kExperts + 8, shifted.end());
  EXPECT_EQ(
      outcome(problem, deepseek(),
              routed(deepseek(), with_logits(floats({kTokens, kExperts}, shifted), problem.find("bias")))),
      "topk_ids");
  for (const float factor : {0.0F, -1.0F, 2.5F, 1.0001F, NAN, INFINITY}) {
    TensorMap outputs = routed(deepseek(), problem);
    outputs["topk_weights"].mutable_values<float>().back() *= factor;
    EXPECT_EQ(outcome(problem, deepseek(), outputs), "topk_weights") << factor;
  }
  EXPECT_THAT(judge(problem, deepseek(), {}).outcome.message(), HasSubstr("gave no output 'topk_ids'"));
}

TEST(ValidSet, ANonFiniteRowNeedsDistinctIdsInRange) {
  const Router router{.top_k = 2};
  for (const float bad : {NAN, INFINITY}) {
    const Problem problem = with_logits(floats({1, 4}, {0, bad, 1, 2}));
    const auto with_ids = [&](int32_t a, int32_t b) {
      return outcome(problem, router, outputs_of({ints({1, 2}, {a, b}), floats({1, 2}, {NAN, 0})}));
    };
    EXPECT_EQ(with_ids(3, 1), "pass");
    EXPECT_EQ(with_ids(0, 0), "topk_ids");
    EXPECT_EQ(with_ids(0, 4), "topk_ids");
    EXPECT_EQ(with_ids(-1, 0), "topk_ids");
    EXPECT_TRUE(ValidRoutings(problem, router, {}).alternatives(0).empty());
    const Router zeroing{.top_k = 2, .zero_nonfinite_scores = true};
    EXPECT_EQ(outcome(problem, zeroing, routed(zeroing, problem)), "pass");
    EXPECT_EQ(outcome(problem, zeroing, routed(router, problem)), "topk_weights");
  }
}

TEST(ValidSet, ChecksPaddingSharedSlotsAndHashedIds) {
  const Router router{.top_k = 2, .n_shared = 1, .shared_weight = 0.4F, .valid_tokens = 1};
  Problem problem = with_logits(floats({2, 4}, {0, 1, 2, -INFINITY, 0, 1, 2, 3}));
  problem.weights["tid2eid"] = ints({1, 2}, {3, 0});
  problem.inputs["input_ids"] = Tensor(DType::I64, {2});
  const auto changed = [&](const char* name, int64_t index, auto value) {
    TensorMap outputs = routed(router, problem);
    outputs[name].mutable_values<decltype(value)>()[index] = value;
    return outcome(problem, router, outputs);
  };
  EXPECT_EQ(changed("topk_weights", 3, NAN), "pass");
  EXPECT_EQ(changed("topk_ids", 0, 2), "topk_ids");
  EXPECT_EQ(changed("topk_ids", 2, 5), "topk_ids");
  EXPECT_EQ(changed("topk_weights", 2, 1.0F), "topk_weights");
  EXPECT_EQ(changed("topk_ids", 3, 0), "topk_ids");
}

// The listing and the test of one set are separate algorithms, so each checks the other, on every set.
TEST(ValidSet, ListsExactlyTheSetsThatPass) {
  std::mt19937 random(8);
  int64_t ambiguous = 0;
  for (int trial = 0; trial < 200; ++trial) {
    const Router router{.top_k = 2,
                        .score = Score::None,
                        .n_group = trial % 5 == 0 ? 1 : 3,
                        .topk_group = 1 + trial % 2,
                        .group_score = static_cast<GroupScore>(trial / 2 % 2),
                        .mask = static_cast<GroupMask>(trial / 4 % 2)};
    std::vector<float> logits(6);
    for (float& logit : logits) logit = static_cast<float>(random() % 5) - 2;
    const Problem problem = with_logits(floats({1, 6}, logits));
    std::set<std::set<int64_t>> passing;
    for (int32_t a = 0; a < 6; ++a) {
      for (int32_t b = 0; b < a; ++b) {
        const Routing pair{ints({1, 2}, {a, b}), floats({1, 2}, {logits[a], logits[b]})};
        if (outcome(problem, router, outputs_of(pair)) == "pass") passing.insert({a, b});
      }
    }
    const ValidRoutings valid(problem, router, {});
    std::set<std::set<int64_t>> listed;
    for (const Routing& routing : valid.alternatives(0)) {
      const std::vector<int64_t> ids = to_integers(routing.ids);
      listed.emplace(ids.begin(), ids.end());
    }
    ASSERT_EQ(listed, passing) << trial;
    EXPECT_TRUE(valid.alternatives(0).front().ids == valid.reference().ids);
    ambiguous += valid.unique(0) ? 0 : 1;
  }
  EXPECT_GT(ambiguous, 50);
  EXPECT_LT(ambiguous, 180);
}

TEST(ValidSet, SeparatedLogitsLeaveOneSetAndLittleWeightError) {
  const ValidRoutings valid(biased(0, 0, 0.1F), deepseek(), {});
  for (int64_t token = 0; token < kTokens; ++token) {
    EXPECT_TRUE(valid.unique(token));
    EXPECT_GT(valid.weight_error(token), 0);
    EXPECT_LT(valid.weight_error(token), 1e-5);
  }
}

}  // namespace
}  // namespace moecheck
