#include "reference/ops/problem.h"

#include <algorithm>
#include <array>

#include "reference/formats/convert.h"

namespace moecheck {
namespace {

constexpr std::array<std::string_view, 10> kExpertTensors{"w13", "w13_scale", "w13_scale2", "w13_zero", "b13",
                                                          "w2",  "w2_scale",  "w2_scale2",  "w2_zero",  "b2"};
constexpr std::array<std::string_view, 10> kInputTensors{
    "x", "topk_ids", "topk_weights", "logits", "input_ids", "z", "y", "a", "a_scale", "a_scale2"};

// Each is a feature of its own name.
constexpr std::array kOptInOps{Op::Align, Op::ActivationQuantize, Op::Combine};

bool has_experts(const Problem& problem) {
  return op_of(problem) == Op::MoeLayer || op_of(problem) == Op::Layout;
}

std::vector<std::string> without_repeats(std::vector<std::string> names) {
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

}  // namespace

const LayerSpec& layer_spec(const Problem& problem) {
  const auto* layout = std::get_if<LayoutSpec>(&problem.op);
  return layout != nullptr ? layout->layer : std::get<LayerSpec>(problem.op);
}

LayerSpec& layer_spec(Problem& problem) {
  auto* layout = std::get_if<LayoutSpec>(&problem.op);
  return layout != nullptr ? layout->layer : std::get<LayerSpec>(problem.op);
}

std::optional<Scheme> scheme_of(const Problem& problem) {
  if (const auto* quantize = std::get_if<QuantizeSpec>(&problem.op)) return quantize->scheme;
  if (const auto* gemm = std::get_if<GemmSpec>(&problem.op)) return gemm->scheme;
  if (const auto* fused = std::get_if<ActivationQuantizeSpec>(&problem.op)) return fused->scheme;
  return has_experts(problem) ? std::optional(layer_spec(problem).scheme) : std::nullopt;
}

std::optional<Router> router_of(const Problem& problem) {
  if (const auto* route = std::get_if<RouteSpec>(&problem.op)) return route->router;
  return has_experts(problem) ? layer_spec(problem).router : std::nullopt;
}

Activation activation_of(const Problem& problem) {
  if (const auto* alone = std::get_if<ActivationSpec>(&problem.op)) return alone->activation;
  if (const auto* fused = std::get_if<ActivationQuantizeSpec>(&problem.op)) return fused->activation;
  return has_experts(problem) ? layer_spec(problem).activation : Activation();
}

Packing packing_of(const Problem& problem) {
  if (const auto* fused = std::get_if<ActivationQuantizeSpec>(&problem.op)) return fused->packing;
  if (const auto* combine = std::get_if<CombineSpec>(&problem.op)) return combine->packing;
  return has_experts(problem) ? layer_spec(problem).packing : Packing();
}

Tensor Problem::find(std::string_view name) const {
  const Tensor input = find_tensor(inputs, name);
  return input ? input : find_tensor(weights, name);
}

std::vector<std::string> features_of(const Problem& problem) {
  std::vector<std::string> features;
  if (const LayerSpec* layer = find_layer(problem)) {
    features = features_of(*layer);
  } else if (const std::optional<Scheme> scheme = scheme_of(problem)) {
    features = features_of(*scheme);
  }
  if (std::ranges::count(kOptInOps, op_of(problem)) > 0) features.push_back(kOpNames.name(op_of(problem)));
  const auto* route = std::get_if<RouteSpec>(&problem.op);
  if (route != nullptr && route->int64_ids) features.emplace_back("route_int64");
  if (router_of(problem).value_or(Router()).score == Score::SparseMixer) features.emplace_back("sparsemixer");
  if (problem.find("expert_scale")) features.emplace_back("expert_scale");
  return without_repeats(std::move(features));
}

std::vector<std::string> all_features() {
  std::vector<std::string> features = all_layer_features();
  const Problem routing{.op = RouteSpec{.router = {.score = Score::SparseMixer}, .int64_ids = true},
                        .weights = {{"expert_scale", Tensor(DType::F32, {1})}}};
  std::ranges::copy(features_of(routing), std::back_inserter(features));
  features.emplace_back(kAnySchemeFeature);
  for (const Op op : kOptInOps) features.push_back(kOpNames.name(op));
  return without_repeats(std::move(features));
}

TensorMap route_results(const RouteSpec& spec, const Routing& routing) {
  const Tensor ids = spec.int64_ids
                         ? Tensor::from_values(DType::I64, routing.ids.shape(), to_integers(routing.ids))
                         : routing.ids;
  return {{"topk_ids", ids}, {"topk_weights", routing.weights}};
}

double expert_bytes(const Problem& problem) {
  return problem.experts ? byte_size(problem.experts->types()) * static_cast<double>(problem.experts->count())
                         : 0;
}

Problem make_problem(OpSpec op, const TensorMap& tensors) {
  Problem problem{.op = std::move(op)};
  TensorMap experts;
  for (const auto& [name, tensor] : tensors) {
    if (std::ranges::find(kExpertTensors, name) != kExpertTensors.end()) {
      experts[name] = tensor;
    } else if (std::ranges::find(kInputTensors, name) != kInputTensors.end()) {
      problem.inputs[name] = tensor;
    } else {
      problem.weights[name] = tensor;
    }
  }
  if (!experts.empty()) problem.experts = stacked_experts(std::move(experts));
  return problem;
}

TensorMap all_tensors(const Problem& problem) {
  TensorMap tensors = problem.experts ? stack_experts(*problem.experts) : TensorMap();
  tensors.insert(problem.weights.begin(), problem.weights.end());
  tensors.insert(problem.inputs.begin(), problem.inputs.end());
  return tensors;
}

}  // namespace moecheck
