#include "reference/layer/layer_spec.h"

#include "reference/core/error.h"
#include "reference/core/type_checker.h"
#include "reference/formats/convert.h"
#include "reference/formats/matrix.h"

namespace moecheck {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 24;

int64_t read_size(const Params& params, std::string_view key, std::optional<int64_t> fallback = {}) {
  const int64_t size = params.integer(key, fallback);
  if (size < 1 || size > kLargestSize) refuse("{} must be between 1 and {}, not {}", key, kLargestSize, size);
  return size;
}

Rank read_rank(const Params& params, const std::string& kind) {
  const Rank rank{read_size(params, kind + "_size", 1), params.integer(kind + "_rank", 0)};
  if (rank.index < 0 || rank.index >= rank.size) {
    refuse("{}_rank must be between 0 and {}, not {}", kind, rank.size - 1, rank.index);
  }
  return rank;
}

// A shared expert in another scheme keeps the layer's dtype, and its kind of FP8 where it has the choice.
Scheme read_shared_scheme(const std::string& name, const Scheme& routed) {
  if (same_name(name, routed.name)) return routed;
  const Scheme plain = find_scheme(name, {.dtype = routed.dtype});
  return find_scheme(name, {.dtype = routed.dtype, .fnuz = routed.fnuz && plain.weights.has_fnuz_form()});
}

void check_options(const LayerSpec& spec) {
  if (spec.router) {
    check_router(*spec.router, spec.experts);
    if (spec.router->top_k != spec.top_k) {
      refuse("top_k is {}, but routing.top_k is {}", spec.top_k, spec.router->top_k);
    }
    if (spec.router->n_shared != 0) refuse("a layer takes no routing.n_shared; use shared_fused");
  }
  if (spec.shared_fused && spec.shared_scheme && *spec.shared_scheme != spec.scheme) {
    refuse("a fused shared expert must have the routed experts' scheme, {}, not {}", spec.scheme.name,
           spec.shared_scheme->name);
  }
  if (spec.unsummed && spec.shared_scheme) refuse("an unsummed output has no place for a shared expert");
}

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

Params with_sizes_from_tensors(const Problem& problem) {
  Params params = problem.params;
  const auto fill = [&](std::string_view key, const Params::Value& value) {
    if (!params.has(key)) params.set(key, value);
  };
  if (!problem.experts) refuse("the tensor 'w13' is missing");
  const TensorTypes types = problem.experts->types();
  const Tensor& x = require_tensor(problem.inputs, "x");
  fill("dtype", std::string(float_format(x.dtype()).name));
  fill("hidden", matrix_shape(types, "w2")[0]);
  fill("intermediate", intermediate_of(types, "w13", activation_from_params(params).gated));
  const Tensor expert_map = problem.find("expert_map");
  fill("experts", expert_map ? expert_map.size() : problem.experts->count());
  if (const Tensor ids = problem.find("topk_ids")) fill("top_k", ids.dim(-1));
  if (problem.find("shared_w13")) fill("shared_scheme", params.text("scheme"));
  if (same_name(params.text("scheme"), "int4_a16") && types.contains("w13_scale")) {
    fill("group_size", params.integer("hidden") / std::max<int64_t>(matrix_shape(types, "w13_scale")[1], 1));
  }
  return params;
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
               int64_t intermediate) {
  const bool gated = spec.activation.gated;
  const int64_t block = scheme.weights.block_rows;
  if (gated && block > 1 && intermediate % block != 0) {
    refuse(
        "{} needs an intermediate size that is a multiple of {}, so that gate and up share no scale block; "
        "{} is not",
        scheme.name, block, intermediate);
  }
  check_weight(checker, prefix + "w13", scheme.weights, (gated ? 2 : 1) * intermediate, spec.hidden, gated);
  check_weight(checker, prefix + "w2", scheme.weights, spec.hidden, intermediate, false);
}

void check_experts(const LayerSpec& spec, const Problem& problem) {
  TypeChecker checker(problem.experts->types(), "each expert's");
  check_mlp(checker, "", spec, spec.scheme, spec.intermediate);
  checker.allow("b13", {{DType::F32, {spec.gemm1_width()}}});
  checker.allow("b2", {{DType::F32, {spec.hidden}}});
  checker.finish();

  const int64_t held = problem.experts->count();
  const Tensor expert_map = problem.find("expert_map");
  if (!expert_map) {
    if (held != spec.experts)
      refuse("the weights hold {} of {} experts, so they need an expert_map", held, spec.experts);
    return;
  }
  for (const int64_t local : to_integers(expert_map)) {
    if (local < -1 || local >= held) refuse("expert_map holds {}, but this rank has {} experts", local, held);
  }
}

void check_routing_tensors(TypeChecker& checker, const LayerSpec& spec, const Problem& problem,
                           int64_t tokens) {
  if (spec.router) {
    check_router_tensors(checker, problem, tokens, spec.experts, spec.top_k, spec.hidden);
    return;
  }
  if (!problem.find("topk_ids"))
    refuse("a layer needs topk_ids and topk_weights, or the 'routing' parameters");
  const Shape routes{tokens, spec.top_k};
  checker.require("topk_ids", {{DType::I32, routes}, {DType::I64, routes}});
  checker.require("topk_weights", {{DType::F32, routes}});
}

void check_other_tensors(const LayerSpec& spec, const Problem& problem) {
  TensorTypes types = types_of(problem.inputs);
  types.merge(types_of(problem.weights));
  TypeChecker checker(types, "the tensor");
  const int64_t tokens = require_tensor(problem.inputs, "x").dim(0);
  const DType dtype = spec.scheme.dtype->storage;
  checker.require("x", {{dtype, {tokens, spec.hidden}}});
  check_routing_tensors(checker, spec, problem, tokens);
  checker.allow("expert_map", {{DType::I32, {spec.experts}}});
  if (spec.scheme.activations.takes_static_scale()) {
    for (const char* name : {"x_scale", "act_scale"})
      checker.allow(name, {{DType::F32, {1}}, {DType::F32, {}}});
  }
  // Only the first expert-parallel rank holds a separate shared expert.
  if (spec.shared_scheme && (spec.shared_fused || spec.ep.index == 0 || types.contains("shared_w13"))) {
    const int64_t width =
        spec.shared_fused ? spec.intermediate : intermediate_of(types, "shared_w13", spec.activation.gated);
    check_mlp(checker, "shared_", spec, *spec.shared_scheme, width);
    checker.allow("shared_gate", {{dtype, {1, spec.hidden}}});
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
  checker.allow("bias", {{DType::F32, {experts}}});
  if (const Tensor table = problem.find("tid2eid")) {
    checker.require("tid2eid", {{DType::I32, {table.dim(0), top_k}}});
    checker.require("input_ids", {{DType::I64, {tokens}}, {DType::I32, {tokens}}});
  }
}

Params to_params(const LayerSpec& spec) {
  Params params{{"op", "moe_layer"},
                {"experts", spec.experts},
                {"top_k", spec.top_k},
                {"hidden", spec.hidden},
                {"intermediate", spec.intermediate},
                {"weight_on", kWeightOnNames.name(spec.weight_on)},
                {"unsummed", spec.unsummed},
                {"tp_size", spec.tp.size},
                {"tp_rank", spec.tp.index},
                {"ep_size", spec.ep.size},
                {"ep_rank", spec.ep.index}};
  params.merge(to_params(spec.scheme));
  params.merge(to_params(spec.activation));
  if (spec.router) params.merge(to_params(*spec.router), "routing.");
  if (spec.shared_scheme) {
    params.set("shared_scheme", std::string(spec.shared_scheme->name));
    params.set("shared_fused", spec.shared_fused);
  }
  if (spec.capacity) params.set("capacity", *spec.capacity);
  return params;
}

LayerSpec layer_spec_from_params(const Params& params) {
  LayerSpec spec;
  spec.scheme = scheme_from_params(params);
  if (Params routing = params.under("routing."); !routing.empty()) {
    if (!routing.has("top_k")) routing.set("top_k", read_size(params, "top_k"));
    spec.router = router_from_params(routing);
  }
  spec.experts = read_size(params, "experts");
  spec.top_k = read_size(params, "top_k", spec.router ? std::optional(spec.router->top_k) : std::nullopt);
  spec.hidden = read_size(params, "hidden");
  spec.intermediate = read_size(params, "intermediate");
  spec.activation = activation_from_params(params);
  spec.weight_on = kWeightOnNames.parse(params.text("weight_on", "output"));
  if (params.has("shared_scheme")) {
    spec.shared_scheme = read_shared_scheme(params.text("shared_scheme"), spec.scheme);
    spec.shared_fused = params.flag("shared_fused", false);
  }
  spec.unsummed = params.flag("unsummed", false);
  spec.tp = read_rank(params, "tp");
  spec.ep = read_rank(params, "ep");
  if (params.has("capacity")) spec.capacity = read_size(params, "capacity");
  check_options(spec);
  return spec;
}

LayerSpec layer_spec(const Problem& problem) {
  const LayerSpec spec = layer_spec_from_params(with_sizes_from_tensors(problem));
  check_other_tensors(spec, problem);
  check_experts(spec, problem);
  return spec;
}

}  // namespace moecheck
