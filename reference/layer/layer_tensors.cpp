#include "reference/layer/layer_tensors.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/core/type_checker.h"
#include "reference/formats/convert.h"
#include "reference/formats/matrix.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {
namespace {

const Shape& matrix_shape(const TensorTypes& types, std::string_view name) {
  const auto found = types.find(name);
  if (found == types.end()) refuse("the tensor '{}' is missing", name);
  if (found->second.shape.size() != 2) {
    refuse("'{}' must be a matrix for each expert, not {}", name, to_string(found->second.shape));
  }
  return found->second.shape;
}

int64_t intermediate_of(const TensorTypes& types, std::string_view w13, bool gated) {
  return matrix_shape(types, w13)[0] / (gated ? 2 : 1);
}

void fill(Params& params, std::string_view key, const Params::Value& value) {
  if (!params.has(key)) params.set(key, value);
}

void check_weight(TypeChecker& checker, const std::string& name, const Quantization& quantization,
                  int64_t rows, int64_t cols, bool has_halves) {
  for (const auto& [tensor, type] : weight_types(name, quantization, rows, cols)) {
    std::vector<TensorType> allowed{type};
    if (type.shape.empty()) allowed.push_back({type.dtype, {1}});
    if (type.shape.empty() && has_halves) allowed.push_back({type.dtype, {2}});
    if (tensor.ends_with("_zero")) {
      checker.allow(tensor, allowed);
    } else {
      checker.require(tensor, allowed);
    }
  }
}

void check_mlp(TypeChecker& checker, const std::string& prefix, const LayerSpec& spec, const Scheme& scheme,
               int64_t hidden, int64_t intermediate) {
  const bool gated = spec.activation.gated;
  const int64_t block = scheme.weights.block_rows;
  if (gated && block > 1 && intermediate % block != 0) {
    refuse(
        "{} needs an intermediate size that is a multiple of {}, so that gate and up share no scale block; "
        "{} is not",
        scheme.name, block, intermediate);
  }
  check_weight(checker, prefix + "w13", scheme.weights, (gated ? 2 : 1) * intermediate, hidden, gated);
  check_weight(checker, prefix + "w2", scheme.weights, hidden, intermediate, false);
}

void check_experts(const LayerSpec& spec, const Problem& problem) {
  TypeChecker checker(problem.experts->types(), "each expert's");
  check_mlp(checker, "", spec, spec.scheme, spec.hidden, spec.intermediate);
  checker.allow("b13", {{DType::F32, {spec.gemm1_width()}}});
  checker.allow("b2", {{DType::F32, {spec.hidden}}});
  checker.finish();

  const int64_t held = problem.experts->count();
  const Tensor expert_map = problem.find("expert_map");
  if (!expert_map) {
    if (held != spec.physical_experts())
      refuse("the weights hold {} of {} experts, so they need an expert_map", held, spec.physical_experts());
    return;
  }
  for (const int64_t local : to_integers(expert_map)) {
    if (local < -1 || local >= held) refuse("expert_map holds {}, but this rank has {} experts", local, held);
  }
}

void check_routing_tensors(TypeChecker& checker, const LayerSpec& spec, const Problem& problem,
                           int64_t tokens) {
  if (spec.router) {
    check_router_tensors(checker, problem, tokens, spec.routable_experts(), spec.top_k, spec.model_hidden());
    return;
  }
  if (!problem.find("topk_ids"))
    refuse("a layer needs topk_ids and topk_weights, or the 'routing' parameters");
  const Shape routes{tokens, spec.top_k};
  checker.require("topk_ids", {{DType::I32, routes}, {DType::I64, routes}});
  checker.require("topk_weights", {{DType::F32, routes}});
}

void check_latent_tensors(TypeChecker& checker, const LayerSpec& spec, const Latent& latent) {
  const DType dtype = spec.scheme.dtype->storage;
  checker.require("latent_down", {{dtype, {spec.hidden, latent.model_hidden}}});
  checker.require("latent_up", {{dtype, {latent.model_hidden, spec.hidden}}});
  if (latent.norm_eps) checker.require("latent_norm", {{dtype, {spec.hidden}}});
  if (!latent.bias) return;
  checker.require("latent_down_bias", {{DType::F32, {spec.hidden}}});
  checker.require("latent_up_bias", {{DType::F32, {latent.model_hidden}}});
}

void check_replicas(TypeChecker& checker, const LayerSpec& spec, const Problem& problem) {
  const Tensor& replicas = require_tensor(problem.weights, "replicas");
  const int64_t most = replicas.rank() == 2 ? replicas.dim(1) : 1;
  checker.require("replicas", {{DType::I32, {spec.experts, most}}});
  checker.require("replica_counts", {{DType::I32, {spec.experts}}});
  const std::vector<int64_t> counts = to_integers(problem.find("replica_counts"));
  const std::vector<int64_t> ids = to_integers(replicas);
  for (int64_t id = 0; id < spec.experts; ++id) {
    if (counts[id] < 1 || counts[id] > most)
      refuse("replica_counts must be from 1 to {}, and that of expert {} is {}", most, id, counts[id]);
    for (const int64_t physical : std::span(ids).subspan(id * most, counts[id])) {
      if (physical < 0 || physical >= spec.physical_experts())
        refuse("replicas holds {}, but there are {} physical experts", physical, spec.physical_experts());
    }
  }
}

// The kernel gets no router weights, and does not see a token that has no row.
void check_grouped_routes(const Problem& problem) {
  const LayerSpec& spec = layer_spec(problem);
  if (std::ranges::any_of(to_floats(problem.find("topk_weights")), [](float weight) { return weight != 1; }))
    refuse("with rows that are grouped by expert, every router weight must be 1");
  const Tensor x = problem.find("x");
  for (int64_t token = 0; spec.scheme.activations.per_tensor() && token < x.dim(0); ++token) {
    const auto is_routed = [&](int64_t id) { return id >= 0 && id < spec.experts; };
    if (std::ranges::none_of(to_integers(problem.find("topk_ids")[token]), is_routed) &&
        largest_magnitude(to_floats(x[token])) != 0)
      refuse("token {} has no row among those of the experts, so its x must be 0", token);
  }
}

void check_other_tensors(const LayerSpec& spec, const Problem& problem) {
  TensorTypes types = types_of(problem.inputs);
  types.merge(types_of(problem.weights));
  TypeChecker checker(types, "the tensor");
  const int64_t tokens = require_tensor(problem.inputs, "x").dim(0);
  const DType dtype = spec.scheme.dtype->storage;
  checker.require("x", {{dtype, {tokens, spec.model_hidden()}}});
  check_routing_tensors(checker, spec, problem, tokens);
  if (spec.latent) check_latent_tensors(checker, spec, *spec.latent);
  if (!spec.packing.grouped()) checker.allow("expert_map", {{DType::I32, {spec.physical_experts()}}});
  if (spec.redundant > 0) check_replicas(checker, spec, problem);
  if (spec.quantized_x && types.contains("router_weight"))
    refuse("a router GEMM needs x itself, not quantized_x");
  if (spec.scheme.activations.takes_static_scale()) {
    for (const char* name : {"x_scale", "act_scale"})
      checker.allow(name, {{DType::F32, {1}}, {DType::F32, {}}});
  }
  // Only the first expert-parallel rank holds a separate shared expert.
  if (spec.shared_scheme && (spec.shared_fused || spec.ep.index == 0 || types.contains("shared_w13"))) {
    const int64_t width =
        spec.shared_fused ? spec.intermediate : intermediate_of(types, "shared_w13", spec.activation.gated);
    check_mlp(checker, "shared_", spec, *spec.shared_scheme, spec.model_hidden(), width);
    checker.allow("shared_gate", {{dtype, {1, spec.model_hidden()}}});
  }
  checker.finish();
}

}  // namespace

void check_router_tensors(TypeChecker& checker, const Problem& problem, int64_t tokens, int64_t experts,
                          int64_t top_k, int64_t hidden) {
  if (problem.find("router_weight")) {
    checker.require("router_weight", any_float({experts, hidden}));
    checker.allow("router_bias", {{DType::F32, {experts}}});
  } else {
    checker.require("logits", any_float({tokens, experts}));
  }
  for (const char* name : {"bias", "expert_scale"}) checker.allow(name, {{DType::F32, {experts}}});
  if (const Tensor table = problem.find("tid2eid")) {
    checker.require("tid2eid", {{DType::I32, {table.dim(0), top_k}}});
    checker.require("input_ids", {{DType::I64, {tokens}}, {DType::I32, {tokens}}});
  }
}

Params with_sizes_from_experts(Params params, const Problem& tensors) {
  if (!tensors.experts) refuse("the tensor 'w13' is missing");
  const TensorTypes types = tensors.experts->types();
  const Tensor expert_map = tensors.find("expert_map");
  const Tensor replica_counts = tensors.find("replica_counts");
  const int64_t physical = expert_map ? expert_map.size() : tensors.experts->count();
  fill(params, "experts", replica_counts ? replica_counts.size() : physical);
  if (replica_counts) fill(params, "redundant", physical - replica_counts.size());
  // Arranged weights are no matrices, and come with their sizes.
  if (!params.has("hidden")) params.set("hidden", matrix_shape(types, "w2")[0]);
  if (!params.has("intermediate"))
    params.set("intermediate", intermediate_of(types, "w13", activation_from_params(params).gated));
  if (const Scheme scheme = find_scheme(params.text("scheme"));
      scheme.weights.scale == scheme.dtype && types.contains("w13_scale") && !params.has("group_size")) {
    params.set("group_size",
               matrix_shape(types, "w2")[0] / std::max<int64_t>(matrix_shape(types, "w13_scale")[1], 1));
  }
  return params;
}

Params with_sizes_from_tensors(Params params, const Problem& tensors) {
  if (const Tensor down = tensors.find("latent_down"); down && down.rank() == 2) {
    fill(params, "latent", down.dim(0));
    fill(params, "hidden", down.dim(1));
    fill(params, "latent_bias", static_cast<bool>(tensors.find("latent_up_bias")));
  }
  params = with_sizes_from_experts(std::move(params), tensors);
  fill(params, "dtype", std::string(float_format(require_tensor(tensors.inputs, "x").dtype()).name));
  if (const Tensor ids = tensors.find("topk_ids")) fill(params, "top_k", ids.dim(-1));
  if (tensors.find("shared_w13")) fill(params, "shared_scheme", params.text("scheme"));
  return params;
}

void check_layer_tensors(const Problem& problem) {
  check_other_tensors(layer_spec(problem), problem);
  check_experts(layer_spec(problem), problem);
  if (layer_spec(problem).packing.grouped()) check_grouped_routes(problem);
}

}  // namespace moecheck
