#include "reference/routing/router.h"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "reference/formats/convert.h"
#include "reference/ops/problem.h"
#include "reference/routing/named_routers.h"
#include "testing/errors.h"

namespace moecheck {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatEq;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Tensor floats(Shape shape, const std::vector<float>& values) { return f32_tensor(std::move(shape), values); }

Routing route_row(const Router& router, const std::vector<float>& logits, const TensorMap& tensors = {}) {
  return route(router, floats({1, std::ssize(logits)}, logits), make_problem({}, tensors));
}

TEST(Router, TiesGoToTheLowerIndex) {
  EXPECT_THAT(to_integers(route_row({.top_k = 3}, {0, 1, 2, 1, 1}).ids), ElementsAre(2, 1, 3));
}

TEST(Router, TheBiasChoosesButNeverWeighs) {
  const Routing routing = route_row({}, {0, 0}, {{"bias", floats({2}, {0, 1})}});
  EXPECT_THAT(to_integers(routing.ids), ElementsAre(1));
  EXPECT_THAT(to_floats(routing.weights), ElementsAre(0.5F));
}

TEST(Router, GroupScoreAndMaskDecide) {
  Router router{.score = Score::None, .n_group = 2};
  EXPECT_THAT(to_integers(route_row(router, {0.9F, 0.1F, 0.6F, 0.6F}).ids), ElementsAre(2));
  router.group_score = GroupScore::Max;
  EXPECT_THAT(to_integers(route_row(router, {0.9F, 0.1F, 0.6F, 0.6F}).ids), ElementsAre(0));
  EXPECT_THAT(to_integers(route_row(router, {-0.1F, -0.2F, -0.6F, -0.7F}).ids), ElementsAre(0));
  router.mask = GroupMask::Zero;
  EXPECT_THAT(to_integers(route_row(router, {-0.1F, -0.2F, -0.6F, -0.7F}).ids), ElementsAre(2));
}

TEST(Router, ANanRowKeepsDistinctIds) {
  const Routing kept = route_row({.top_k = 2}, {1, kNan, 3});
  EXPECT_THAT(to_integers(kept.ids), ElementsAre(0, 1));
  EXPECT_TRUE(std::isnan(to_floats(kept.weights)[0]));
  EXPECT_THAT(to_floats(route_row({.top_k = 2, .zero_nonfinite_scores = true}, {1, kNan, 3}).weights),
              ElementsAre(0, 0));
}

TEST(Router, SharedSlotsAreUnscaledAndPaddingHasNoExpert) {
  const Router router{
      .post = Normalization::Sum, .scale = 2, .n_shared = 1, .shared_weight = 0.25F, .valid_tokens = 1};
  const Routing routing = route(router, floats({2, 2}, {0, 1, 1, 0}), {});
  EXPECT_THAT(to_integers(routing.ids), ElementsAre(1, 2, -1, -1));
  EXPECT_THAT(to_floats(routing.weights), ElementsAre(2, 0.25F, 0, 0));
}

TEST(Router, LogitsComeFromXAndAreRounded) {
  const Problem problem = make_problem({}, {{"x", floats({1, 2}, {1, 0x1p-10F})},
                                            {"router_weight", floats({2, 2}, {1, 1, 2, 0})},
                                            {"router_bias", floats({2}, {0, 1})}});
  EXPECT_THAT(to_floats(router_logits({}, problem)), ElementsAre(1 + 0x1p-10F, 3));
  EXPECT_THAT(to_floats(router_logits({.logits_dtype = &kBf16}, problem)), ElementsAre(1, 3));
}

TEST(Router, AHashTableFixesTheIds) {
  TensorMap tensors{{"tid2eid", Tensor::from_values<int32_t>(DType::I32, {2, 2}, {0, 1, 2, 0})},
                    {"input_ids", Tensor::from_values<int64_t>(DType::I64, {1}, {1})}};
  const Router router{.top_k = 2, .score = Score::None, .post = Normalization::Sum};
  const Routing routing = route_row(router, {3, 9, 1}, tensors);
  EXPECT_THAT(to_integers(routing.ids), ElementsAre(2, 0));
  EXPECT_THAT(to_floats(routing.weights), ElementsAre(FloatEq(0.25F), FloatEq(0.75F)));
  EXPECT_REFUSED(route_row(router, {3, 9}, tensors), "'tid2eid' holds 2");
  tensors["input_ids"] = Tensor::from_values<int64_t>(DType::I64, {1}, {2});
  EXPECT_REFUSED(route_row(router, {3, 9, 1}, tensors), "'input_ids' holds 2");
}

TEST(Router, RefusesWhatCannotBeChosen) {
  EXPECT_REFUSED(check_router({.top_k = 9}, 8), "top_k 9");
  EXPECT_REFUSED(check_router({.n_group = 3}, 8), "must divide");
  EXPECT_REFUSED(check_router({.n_group = 8}, 8), "use max");
  EXPECT_REFUSED(check_router({.top_k = 3, .n_group = 4}, 8), "raise topk_group");
  EXPECT_REFUSED(router_from_params({{"scor", "none"}}), "score");
  EXPECT_REFUSED(router_from_params({{"weight_dtype", "e4m3"}}), "f32, bf16 or fp16");
  EXPECT_REFUSED(route_row({}, {0, 0}, {{"bias", floats({1}, {0})}}), "one value for each expert");
}

TEST(Router, NamedRoutersArePossibleAndSurviveTheirParameters) {
  for (const NamedRouter& named : named_routers()) {
    EXPECT_NO_THROW(check_router(named.router, 64)) << named.name;
    EXPECT_TRUE(router_from_params(to_params(named.router)) == named.router) << named.name;
    EXPECT_EQ(&find_router(named.name), &named);
  }
}

}  // namespace
}  // namespace moecheck
