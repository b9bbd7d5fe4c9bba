#include <algorithm>

#include "errors.h"
#include "ops.h"

namespace cuda_backend {
namespace {

Router read_router(const Call& call, int experts) {
  const auto count = [&](const std::string& key, int64_t fallback, int64_t least) {
    const int64_t value = call.integer("routing." + key, fallback);
    require(value >= least && value <= SortRoutes::kMaxExperts, "routing." + key + " is out of range");
    return static_cast<int>(value);
  };
  require(experts <= SortRoutes::kMaxExperts, "more than 4096 experts");
  const Router router{
      .experts = experts,
      .top_k = count("top_k", call.integer("top_k", 1), 1),
      .n_group = count("n_group", 1, 1),
      .topk_group = count("topk_group", 1, 0),
      .n_shared = count("n_shared", 0, 0),
      .valid_tokens = call.integer("routing.valid_tokens", INT64_MAX),
      .eps = call.real("routing.eps", 0),
      .scale = call.real("routing.scale", 1),
      .shared_weight = call.real("routing.shared_weight", 1),
      .score = static_cast<Score>(call.choice(
          "routing.score", "softmax", {"none", "softmax", "sigmoid", "sqrt_softplus", "sparsemixer"})),
      .post = static_cast<Post>(call.choice("routing.post", "none", {"none", "softmax", "sigmoid", "sum"})),
      .logits_dtype = call.dtype("routing.logits_dtype", "f32"),
      .score_dtype = call.dtype("routing.score_dtype", "f32"),
      .bias_dtype = call.dtype("routing.bias_dtype", "f32"),
      .weight_dtype = call.dtype("routing.weight_dtype", "f32"),
      .zero_nonfinite = call.choice("routing.nan", "keep", {"keep", "zero"}) == 1,
      .group_top2 = call.choice("routing.group_score", "top2", {"max", "top2"}) == 1,
      .mask_zero = call.choice("routing.mask", "-inf", {"-inf", "zero"}) == 1};
  require(router.top_k <= experts && experts % router.n_group == 0 &&
              (router.n_group == 1 || router.topk_group <= router.n_group),
          "the router's top_k or groups do not fit its experts");
  return router;
}

Rows add_logits(Queue& queue, const Router& router) {
  const Call& call = queue.call();
  const Rows x = call.rows("x");
  auto* logits = queue.output_or_scratch<float>("logits", x.count * router.experts);
  queue.add(ComputeLogits{x, call.rows("router_weight"), call.input<float>("router_bias"), logits,
                          router.logits_dtype});
  return {logits, x.count, router.experts, router.experts, Dtype::F32};
}

}  // namespace

Routes add_router(Queue& queue) {
  const Call& call = queue.call();
  const bool given = call.has("logits");
  const Router router = read_router(call, given ? call.size("logits", 1) : call.size("router_weight", 0));
  ChooseExperts choice{router, given ? call.rows("logits") : add_logits(queue, router),
                       call.input<float>("bias"), call.input<float>("expert_scale")};
  if (call.has("tid2eid")) {
    choice.hash_table = call.input<int32_t>("tid2eid");
    choice.vocabulary = call.size("tid2eid", 0);
    choice.input_ids = call.input<void>("input_ids");
    choice.wide_input_ids = call.tensor("input_ids").dtype.bits == 64;
  }
  const int64_t routes = choice.logits.count * (router.top_k + router.n_shared);
  choice.wide_ids = call.flag("int64_ids", false);
  choice.ids = queue.output_or_scratch<std::byte>("topk_ids", routes * (choice.wide_ids ? 8 : 4));
  choice.weights = queue.output_or_scratch<float>("topk_weights", routes);
  queue.add(choice);
  const int slots = router.top_k + router.n_shared;
  return {.ids = choice.ids,
          .weights = choice.weights,
          .ids_pitch = slots,
          .weights_pitch = slots,
          .tokens = static_cast<int>(choice.logits.count),
          .top_k = slots,
          .slots = slots,
          .wide_ids = choice.wide_ids};
}

Routes given_routes(const Call& call, const std::string& ids) {
  return {.ids = call.input<void>(ids),
          .weights = call.input<float>("topk_weights"),
          .ids_pitch = call.tensor(ids).strides[0],
          .weights_pitch = call.has("topk_weights") ? call.tensor("topk_weights").strides[0] : 0,
          .tokens = call.size(ids, 0),
          .top_k = call.size(ids, 1),
          .slots = call.size(ids, 1),
          .wide_ids = call.tensor(ids).dtype.bits == 64};
}

}  // namespace cuda_backend
