#include "harness/properties/variants.h"

#include <algorithm>
#include <limits>

#include "cases/mapped_experts.h"
#include "harness/verdicts/routing/valid_set.h"
#include "reference/formats/convert.h"
#include "reference/layer/routes.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// For each expert, the one that it trades places with.
std::vector<int64_t> reversed_ids(const Problem& problem, int64_t experts) {
  std::vector<int64_t> partners = count_up(experts);
  const Tensor map = problem.find("expert_map");
  const std::vector<int64_t> locals = map ? to_integers(map) : partners;
  std::vector<int64_t> ids(problem.experts->count(), -1);
  for (int64_t id = 0; id < experts; ++id) {
    if (locals[id] >= 0) ids[locals[id]] = id;
  }
  if (std::ranges::count(ids, -1) > 0 || std::ranges::count(locals, -1) + std::ssize(ids) != experts)
    return {};
  for (size_t local = 0; local < ids.size(); ++local) partners[ids[local]] = ids[ids.size() - 1 - local];
  return partners;
}

Tensor with_ids_replaced(const Tensor& tensor, const std::vector<int64_t>& partners) {
  std::vector<int64_t> ids = to_integers(tensor);
  for (int64_t& id : ids) {
    if (id >= 0 && id < std::ssize(partners)) id = partners[id];
  }
  if (tensor.dtype() == DType::I64) return Tensor::from_values(DType::I64, tensor.shape(), ids);
  return Tensor::from_values(DType::I32, tensor.shape(), std::vector<int32_t>(ids.begin(), ids.end()));
}

Tensor with_columns(const Tensor& matrix, const std::vector<int64_t>& columns) {
  Tensor result = Tensor::uninitialized(matrix.dtype(), matrix.shape());
  for (int64_t row = 0; row < matrix.dim(0); ++row)
    std::ranges::copy(matrix[row].gather(columns).bytes(), result[row].mutable_bytes().begin());
  return result;
}

void relabel(TensorMap& tensors, const std::vector<int64_t>& partners) {
  for (auto& [name, tensor] : tensors) {
    if (name == "topk_ids" || name == "tid2eid") tensor = with_ids_replaced(tensor, partners);
    if (name == "logits") tensor = with_columns(tensor, partners);
    if (name == "bias" || name == "expert_scale" || name == "router_weight" || name == "router_bias")
      tensor = tensor.gather(partners);
  }
}

// The physical experts trade places, and the logical ids stay. A whole layer also hands each expert's copies
// on to its neighbour, which one rank's part cannot do without changing its result.
Variant rebalanced(const Case& test, const std::vector<int64_t>& partners) {
  const Problem& problem = test.problem;
  const Tensor replicas = problem.find("replicas");
  const int64_t experts = replicas.dim(0);
  const int64_t held = problem.experts->count();
  std::vector<int64_t> sources = count_up(held);
  std::ranges::reverse(sources);
  std::vector<int64_t> heirs = count_up(experts);
  if (!problem.find("expert_map")) {
    std::ranges::rotate(heirs, heirs.begin() + 1);
    for (int64_t id = 0; id < experts; ++id) {
      const int32_t count = problem.find("replica_counts").values<int32_t>()[heirs[id]];
      for (const int32_t physical : replicas[heirs[id]].values<int32_t>().first(count))
        sources[partners[physical]] = replicas[id].values<int32_t>().front();
    }
  }
  Variant variant = unchanged(test);
  TensorMap& weights = variant.test.problem.weights;
  weights["replicas"] = with_ids_replaced(replicas.gather(heirs), partners);
  weights["replica_counts"] = weights["replica_counts"].gather(heirs);
  replace_experts(variant.test, "rebalanced", held, [store = problem.experts, sources](int64_t local) {
    return store->expert(sources[local]);
  });
  return variant;
}

Tensor all_nan(const Format& format, const Shape& shape) {
  return encode_all(format, shape,
                    std::vector<float>(element_count(shape), std::numeric_limits<float>::quiet_NaN()));
}

// In its codes, or where those have no NaN, in its scales.
TensorMap nan_expert(const ExpertStore& store, const Quantization& weights) {
  TensorMap expert = store.expert(0);
  const bool in_codes = weights.element->specials != Specials::None;
  for (const std::string matrix : {"w13", "w2"}) {
    Tensor& tensor = expert.at(in_codes ? matrix : matrix + "_scale");
    const Format& scale = tensor.dtype() == DType::U8 && !in_codes ? *weights.scale : *weights.element;
    tensor = all_nan(tensor.dtype() == DType::U8 ? scale : float_format(tensor.dtype()), tensor.shape());
  }
  for (auto& [name, tensor] : expert) {
    if (name == "b13" || name == "b2") tensor = all_nan(kF32, tensor.shape());
  }
  return expert;
}

}  // namespace

Variant unchanged(const Case& test) { return {test, count_up(token_count(test.problem))}; }

Variant batch_from_the_end(const Case& test, int64_t count, int64_t copies) {
  const int64_t tokens = token_count(test.problem);
  const int64_t period = ownership_period(test.problem);
  std::vector<int64_t> origins(count);
  for (int64_t row = 0; row < count; ++row) {
    const int64_t owned = ceil_div(tokens - row % period, period);
    origins[row] = (owned - 1 - row / period / copies % owned) * period + row % period;
  }
  Variant variant{with_tokens(test, origins)};
  const bool has_every_token = count >= (tokens + period - 1) * copies;
  if (results_follow_tokens(test.problem) && (has_every_token || !tokens_share_a_scale(test.problem)))
    variant.origins = std::move(origins);
  return variant;
}

std::optional<Variant> with_experts_reversed(const Case& test) {
  const LayerSpec& spec = layer_spec(test.problem);
  const int64_t held = test.problem.experts->count();
  std::vector<int64_t> partners = reversed_ids(test.problem, spec.physical_experts());
  if (spec.redundant > 0 && held >= 2 && !partners.empty()) return rebalanced(test, partners);
  const bool breaks_groups = held < spec.routable_experts() && spec.router && spec.router->n_group > 1;
  if (held < 2 || partners.empty() || breaks_groups) return std::nullopt;
  for (int64_t id = spec.experts; id < spec.routable_experts(); ++id) partners.push_back(id);
  Variant variant = unchanged(test);
  relabel(variant.test.problem.inputs, partners);
  relabel(variant.test.problem.weights, partners);
  replace_experts(variant.test, "reversed", held, [store = test.problem.experts, held](int64_t local) {
    return store->expert(held - 1 - local);
  });
  return variant;
}

std::optional<Variant> with_nan_rows(const Case& test) {
  const Problem& problem = test.problem;
  // A router GEMM would pass the NaN on to the router, of which the op `route` has cases of its own.
  if (token_count(problem) < 2 || tokens_share_a_scale(problem) || problem.find("router_weight"))
    return std::nullopt;
  Variant variant = unchanged(test);
  Tensor& x = variant.spoiled.emplace(test).problem.inputs.at("x");
  x = x.clone();
  const Tensor nan = all_nan(float_format(x.dtype()), {x.dim(1)});
  for (int64_t row = 1; row < x.dim(0); row += 3) {
    std::ranges::copy(nan.bytes(), x[row].mutable_bytes().begin());
    variant.spoiled_rows.push_back(row);
  }
  return variant;
}

std::optional<Variant> with_nan_experts(const Case& test) {
  if (!can_move_tokens(test.problem)) return std::nullopt;
  Variant variant = batch_from_the_end(test, 1);
  const Problem& problem = variant.test.problem;
  const LayerSpec& spec = layer_spec(problem);
  // A cast of the bias may be declared, so the choice must stand with and without it.
  Routing routing = layer_routing(spec, problem);
  for (const bool bias_bf16 : {false, true}) {
    if (!spec.router) break;
    const ValidRoutings valid(problem, *spec.router, {.bias_bf16 = bias_bf16});
    if (!valid.unique(0) || valid.reference().ids != routing.ids) return std::nullopt;
  }
  std::set<int64_t> used;
  for (const ExpertRoutes& routes : plan_routes(spec, problem, routing, count_up(1))) {
    if (!routes.shared()) used.insert(routes.local);
  }
  const std::shared_ptr<const ExpertStore> store = problem.experts;
  if (std::ssize(used) == store->count()) return std::nullopt;
  replace_experts(variant.spoiled.emplace(variant.test), "nan", store->count(),
                  [store, used, nan = nan_expert(*store, spec.scheme.weights)](int64_t local) {
                    return used.contains(local) ? store->expert(local) : nan;
                  });
  // Other tokens would keep other experts.
  for (const int64_t local : used) extend_weights_id(*variant.spoiled, std::to_string(local));
  return variant;
}

}  // namespace moecheck
