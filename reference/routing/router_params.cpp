// A Router to and from its parameters, and what makes one possible.
#include <cmath>

#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/routing/router.h"

namespace moecheck {
namespace {

constexpr EnumNames<Score, 5> kScoreNames{"routing score",
                                          {"none", "softmax", "sigmoid", "sqrt_softplus", "sparsemixer"}};
constexpr EnumNames<GroupScore, 2> kGroupScoreNames{"routing group_score", {"top2", "max"}};
constexpr EnumNames<GroupMask, 2> kMaskNames{"routing mask", {"-inf", "zero"}};
constexpr EnumNames<Normalization, 4> kPostNames{"routing post", {"none", "softmax", "sigmoid", "sum"}};
constexpr EnumNames<bool, 2> kNanNames{"routing nan", {"keep", "zero"}};

// Far above any model's, and low enough that no product of sizes overflows.
constexpr int64_t kLargestCount = int64_t{1} << 24;

const Format* read_dtype(const Params& params, std::string_view key) {
  const Format* format = &find_format(params.text(key, kF32.name));
  if (format != &kF32 && format != &kBf16 && format != &kFp16) {
    refuse("routing {} is {}; it must be f32, bf16 or fp16", key, format->name);
  }
  return format;
}

float read_finite(const Params& params, std::string_view key, float fallback) {
  const auto value = static_cast<float>(params.real(key, fallback));
  if (!std::isfinite(value)) refuse("routing {} must be a finite float32 value", key);
  return value;
}

void check_groups(const Router& router, int64_t experts) {
  if (router.n_group < 1 || experts % router.n_group != 0) {
    refuse("routing n_group {} must divide the {} experts", router.n_group, experts);
  }
  if (router.n_group == 1) return;
  if (router.topk_group < 1 || router.topk_group > router.n_group) {
    refuse("routing topk_group {} must be from 1 to n_group, {}", router.topk_group, router.n_group);
  }
  const int64_t group_size = experts / router.n_group;
  if (router.group_score == GroupScore::Top2 && group_size < 2) {
    refuse("routing group_score top2 needs two experts in a group; use max, or fewer groups");
  }
  if (router.topk_group * group_size < router.top_k) {
    refuse("routing keeps {} groups of {} experts, too few for top_k {}; raise topk_group", router.topk_group,
           group_size, router.top_k);
  }
}

}  // namespace

Router router_from_params(const Params& params) {
  params.allow_only({"top_k", "logits_dtype", "score", "score_dtype", "nan", "bias_dtype", "n_group",
                     "topk_group", "group_score", "mask", "post", "eps", "scale", "n_shared", "shared_weight",
                     "weight_dtype", "valid_tokens"},
                    "routing parameter");
  Router router;
  router.top_k = params.integer("top_k", router.top_k);
  router.logits_dtype = read_dtype(params, "logits_dtype");
  router.score = kScoreNames.parse(params.text("score", "softmax"));
  router.score_dtype = read_dtype(params, "score_dtype");
  router.zero_nonfinite_scores = kNanNames.parse(params.text("nan", "keep"));
  router.bias_dtype = read_dtype(params, "bias_dtype");
  router.n_group = params.integer("n_group", router.n_group);
  router.topk_group = params.integer("topk_group", router.topk_group);
  router.group_score = kGroupScoreNames.parse(params.text("group_score", "top2"));
  router.mask = kMaskNames.parse(params.text("mask", "-inf"));
  router.post = kPostNames.parse(params.text("post", "none"));
  router.eps = read_finite(params, "eps", router.eps);
  router.scale = read_finite(params, "scale", router.scale);
  router.n_shared = params.integer("n_shared", router.n_shared);
  router.shared_weight = read_finite(params, "shared_weight", router.shared_weight);
  router.weight_dtype = read_dtype(params, "weight_dtype");
  if (params.has("valid_tokens")) router.valid_tokens = params.integer("valid_tokens");
  return router;
}

Params to_params(const Router& router) {
  Params params{{"top_k", router.top_k},
                {"logits_dtype", std::string(router.logits_dtype->name)},
                {"score", kScoreNames.name(router.score)},
                {"score_dtype", std::string(router.score_dtype->name)},
                {"nan", kNanNames.name(router.zero_nonfinite_scores)},
                {"bias_dtype", std::string(router.bias_dtype->name)},
                {"n_group", router.n_group},
                {"topk_group", router.topk_group},
                {"group_score", kGroupScoreNames.name(router.group_score)},
                {"mask", kMaskNames.name(router.mask)},
                {"post", kPostNames.name(router.post)},
                {"eps", double{router.eps}},
                {"scale", double{router.scale}},
                {"n_shared", router.n_shared},
                {"shared_weight", double{router.shared_weight}},
                {"weight_dtype", std::string(router.weight_dtype->name)}};
  if (router.valid_tokens) params.set("valid_tokens", *router.valid_tokens);
  return params;
}

void check_router(const Router& router, int64_t experts) {
  if (experts < 1 || experts > kLargestCount) {
    refuse("a router needs from 1 to {} experts, not {}", kLargestCount, experts);
  }
  if (router.top_k < 1 || router.top_k > experts) {
    refuse("routing top_k {} must be from 1 to the number of experts, {}", router.top_k, experts);
  }
  check_groups(router, experts);
  if (router.n_shared < 0 || router.n_shared > kLargestCount) {
    refuse("routing n_shared {} must be from 0 to {}", router.n_shared, kLargestCount);
  }
  if (router.score == Score::SparseMixer &&
      (router.post != Normalization::None || router.n_group > 1 || router.score_dtype != &kF32))
    refuse("routing score sparsemixer goes with neither groups, nor post, nor a narrower score_dtype");
  if (router.eps < 0) refuse("routing eps {} must not be negative", router.eps);
  if (router.valid_tokens.value_or(0) < 0) {
    refuse("routing valid_tokens {} must not be negative", *router.valid_tokens);
  }
}

}  // namespace moecheck
