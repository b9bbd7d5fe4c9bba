#include "reference/layer/routes.h"

#include <map>

#include "reference/formats/convert.h"
#include "reference/functions/elementary.h"
#include "reference/gemm/gemm.h"

namespace moecheck {
namespace {

ExpertRoutes shared_routes(const LayerSpec& spec, const Problem& problem, std::span<const int64_t> tokens) {
  ExpertRoutes routes{.id = spec.experts, .local = kSharedExpert};
  for (const int64_t token : tokens) {
    if (!spec.shared_fused || token % spec.ep.size == spec.ep.index) routes.tokens.push_back(token);
  }
  routes.slots.assign(routes.tokens.size(), spec.top_k);
  routes.weights.assign(routes.tokens.size(), 1);
  if (const Tensor gate = problem.find("shared_gate"); gate && routes.size() > 0) {
    const Matrix x = dense_matrix(problem.find("x").gather(routes.tokens));
    multiply(x, dense_matrix(gate), {}, *spec.scheme.dtype, routes.weights);
    for (float& weight : routes.weights) weight = exact_sigmoid(weight);
  }
  return routes;
}

std::vector<float> read_bias(const TensorMap& tensors, std::string_view name) {
  const Tensor bias = find_tensor(tensors, name);
  return bias ? to_floats(bias) : std::vector<float>();
}

}  // namespace

Routing layer_routing(const LayerSpec& spec, const Problem& problem) {
  if (spec.router) return route(*spec.router, router_logits(*spec.router, problem), problem);
  const Tensor& given = require_tensor(problem.inputs, "topk_ids");
  Routing routing{given, require_tensor(problem.inputs, "topk_weights")};
  if (given.dtype() == DType::I32) return routing;
  std::vector<int32_t> ids;
  ids.reserve(given.size());
  for (const int64_t id : to_integers(given))
    ids.push_back(id >= 0 && id < spec.routable_experts() ? static_cast<int32_t>(id) : -1);
  routing.ids = Tensor::from_values(DType::I32, given.shape(), ids);
  return routing;
}

std::vector<ExpertRoutes> plan_routes(const LayerSpec& spec, const Problem& problem, const Routing& routing,
                                      std::span<const int64_t> tokens) {
  const std::span<const int32_t> ids = routing.ids.values<int32_t>();
  const std::span<const float> weights = routing.weights.values<float>();
  const ExpertLocator locator(spec, problem, routing.ids.dim(0));
  std::map<std::pair<int64_t, int64_t>, ExpertRoutes> by_id;  // logical and physical
  for (const int64_t token : tokens) {
    for (int64_t slot = 0; slot < spec.top_k; ++slot) {
      const int64_t id = ids[token * spec.top_k + slot];
      if (id < 0 || id >= spec.experts) continue;
      const int64_t physical = locator.physical(token, id);
      const int64_t local = locator.local(physical);
      if (local < 0) continue;
      const ExpertRoutes none_yet{.id = id, .local = local, .rank = locator.rank(physical)};
      ExpertRoutes& routes = by_id.try_emplace({id, physical}, none_yet).first->second;
      routes.tokens.push_back(token);
      routes.slots.push_back(slot);
      routes.weights.push_back(weights[token * spec.top_k + slot]);
    }
  }
  std::vector<ExpertRoutes> plan;
  plan.reserve(by_id.size() + 1);
  for (auto& [id, routes] : by_id) plan.push_back(std::move(routes));
  if (problem.find("shared_w13")) {
    if (ExpertRoutes shared = shared_routes(spec, problem, tokens); shared.size() > 0)
      plan.push_back(std::move(shared));
  }
  return plan;
}

ExpertRoutes zero_routes(const LayerSpec& spec, const Routing& routing, std::span<const int64_t> tokens) {
  ExpertRoutes routes{.id = spec.routable_experts(), .local = kZeroExperts};
  if (!spec.runs_zero_experts()) return routes;
  for (const int64_t token : tokens) {
    for (int64_t slot = 0; slot < spec.top_k; ++slot) {
      const int64_t id = routing.ids.values<int32_t>()[token * spec.top_k + slot];
      if (id < spec.experts || id >= spec.routable_experts()) continue;
      routes.tokens.push_back(token);
      routes.slots.push_back(slot);
      routes.weights.push_back(routing.weights.values<float>()[token * spec.top_k + slot]);
    }
  }
  return routes;
}

Expert read_expert(const LayerSpec& spec, const TensorMap& tensors, bool shared) {
  const std::string prefix = shared ? "shared_" : "";
  const Quantization& weights = (shared ? spec.shared_scheme.value() : spec.scheme).weights;
  Expert expert;
  expert.w13 = read_matrix(tensors, prefix + "w13", weights, require_tensor(tensors, prefix + "w2").dim(0));
  const int64_t intermediate = expert.w13.rows / (spec.activation.gated ? 2 : 1);
  expert.w2 = read_matrix(tensors, prefix + "w2", weights, intermediate);
  expert.b13 = read_bias(tensors, prefix + "b13");
  expert.b2 = read_bias(tensors, prefix + "b2");
  return expert;
}

Expert load_expert(const LayerSpec& spec, const Problem& problem, int64_t local) {
  const bool shared = local == kSharedExpert;
  return read_expert(spec, shared ? problem.weights : problem.experts->expert(local), shared);
}

}  // namespace moecheck
