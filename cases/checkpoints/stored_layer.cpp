#include "cases/checkpoints/stored_layer.h"

#include <algorithm>

#include "cases/checkpoints/stored_experts.h"
#include "cases/files/text_encoding.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

// Multi-token prediction heads and vision towers reuse the names of the language model's layers.
bool is_language_model(std::string_view prefix) {
  const auto names_other = [&](std::string_view word) { return prefix.find(word) != std::string_view::npos; };
  return (prefix.empty() || prefix.ends_with('.')) &&
         std::ranges::none_of(std::array{"mtp", "vision", "visual"}, names_other);
}

// The MoE block's name with its final dot, found by its router.
std::string find_block(const WeightFiles& files, const Family& family, int64_t layer) {
  const std::string block = fmt::format("layers.{}.{}.", layer, family.block);
  const std::string router = fmt::format("{}{}.weight", block, family.router_module);
  std::vector<std::string> prefixes;
  for (const std::string& name : files.names_ending_in(router)) {
    std::string prefix = name.substr(0, name.size() - router.size());
    if (is_language_model(prefix)) prefixes.push_back(std::move(prefix));
  }
  if (prefixes.empty())
    refuse("no tensor is named '{}', so the weights do not hold layer {}'s router", router, layer);
  if (prefixes.size() > 1) {
    refuse("'{}' is there under both '{}' and '{}'; keep one model in a folder", router,
           printable(prefixes[0]), printable(prefixes[1]));
  }
  return prefixes[0] + block;
}

Tensor read_hash_table(WeightFiles& files, const std::string& name, const Model& model) {
  const StoredTensor& stored = files.get(name);
  const Shape& shape = stored.type.shape;
  const bool integers = stored.type.dtype == DType::I64 || stored.type.dtype == DType::I32;
  if (!integers || shape.size() != 2 || shape[0] == 0 || shape[1] != model.router.top_k) {
    refuse("the tensor '{}' is {}, but must be I64[vocabulary,{}]", printable(name), to_string(stored),
           model.router.top_k);
  }
  std::vector<int32_t> ids;
  for (const int64_t id : to_integers(stored.read())) {
    if (id < 0 || id >= model.experts)
      refuse("'{}' holds {}, but there are {} experts", printable(name), id, model.experts);
    ids.push_back(static_cast<int32_t>(id));
  }
  return Tensor::from_values(DType::I32, shape, ids);
}

TensorMap read_router(WeightFiles& files, const ModelConfig& config, const std::string& block, int64_t layer,
                      const Format& dtype) {
  const Model& model = config.model;
  const std::string module = fmt::format("{}{}.", block, config.family->router_module);
  const bool in_dtype = files.get(module + "weight").type.dtype == dtype.storage;
  TensorMap tensors{{"router_weight", files.floats(module + "weight", {model.experts, model.hidden},
                                                   in_dtype ? dtype : kF32)}};
  if (model.router_bias) tensors["router_bias"] = files.floats(module + "bias", {model.experts});
  if (config.hash_layers.contains(layer)) {
    tensors["tid2eid"] = read_hash_table(files, module + "tid2eid", model);
  } else if (model.selection_bias) {
    tensors["bias"] = files.floats(module + std::string(config.family->selection_bias), {model.experts});
  }
  return tensors;
}

// Tensors tell the weights' format, and the configuration that of the activations.
DeclaredScheme reconcile(const StoredExperts& experts, const QuantConfig& config) {
  const Quantization weights = find_scheme(experts.scheme).weights;
  if (!weights.scaled()) {
    const bool declared_static =
        !config.schemes.empty() && config.schemes.front().static_inputs.value_or(false);
    if (experts.x_scale || (declared_static && !config.excludes(experts.module))) {
      refuse(
          "static input scales need a checkpoint that was quantized with them, but '{}' is {}; drop the "
          "static quantization from it and use --scheme, which has dynamic scales",
          printable(experts.module), experts.scheme);
    }
    return {std::string(experts.scheme)};
  }
  if (config.schemes.empty()) return {std::string(experts.scheme)};
  for (const DeclaredScheme& declared : config.schemes) {
    if (find_scheme(declared.scheme).weights == weights) return declared;
  }
  refuse("its configuration declares {}, but '{}' is stored as {}; take both from the same release",
         config.schemes.front().scheme, printable(experts.module), experts.scheme);
}

TensorMap read_input_scales(const StoredExperts& experts, const DeclaredScheme& declared,
                            const Scheme& scheme) {
  if (!scheme.activations.takes_static_scale()) return {};
  const bool needed = scheme.activations.global_scale && declared.other_activations.empty();
  if (!needed && !declared.static_inputs.value_or(experts.x_scale.has_value())) return {};
  if (!experts.x_scale) {
    refuse(
        "its activations have static scales, but '{}' has no input scale; use a calibrated checkpoint, or "
        "declare dynamic activations",
        printable(experts.module));
  }
  if (*experts.x_scale == 0 || *experts.act_scale == 0)
    refuse("its input scales are 0; use a calibrated checkpoint");
  return {{"x_scale", f32_tensor({1}, std::span(&*experts.x_scale, 1))},
          {"act_scale", f32_tensor({1}, std::span(&*experts.act_scale, 1))}};
}

void add_shared_expert(WeightFiles& files, const ModelConfig& config, const std::string& block,
                       StoredLayer& layer) {
  const StoredExperts shared = find_shared_expert(files, config, block);
  const Format& dtype = *layer.spec.scheme.dtype;
  const Scheme stored = find_scheme(shared.scheme);
  const bool dense = !stored.weights.scaled();
  layer.spec.shared_scheme = stored.weights == layer.spec.scheme.weights
                                 ? layer.spec.scheme
                                 : find_scheme(dense ? dtype.name : stored.name, {.dtype = &dtype});
  for (const auto& [name, tensor] : shared.store->expert(0)) {
    layer.problem.weights["shared_" + name] = dense ? as_format(tensor, dtype) : tensor;
  }
  if (config.model.shared_gate) {
    layer.problem.weights["shared_gate"] =
        files.floats(block + "shared_expert_gate.weight", {1, config.model.hidden}, dtype);
  }
}

}  // namespace

StoredLayer read_stored_layer(const std::filesystem::path& folder, const ModelConfig& config, int64_t layer) {
  WeightFiles files(folder);
  const Model& model = config.model;
  const std::string block = find_block(files, *config.family, layer);
  const StoredExperts experts = find_routed_experts(files, config, block);
  const DeclaredScheme declared = reconcile(experts, config.quantization);
  // 16-bit weights say their own dtype, whatever config.json does.
  const bool dense = !find_scheme(declared.scheme).weights.scaled();
  const Scheme scheme = find_scheme(declared.scheme, {.dtype = dense ? nullptr : config.dtype});

  StoredLayer stored{.spec = {.scheme = scheme,
                              .experts = model.experts,
                              .top_k = model.router.top_k,
                              .hidden = model.hidden,
                              .intermediate = model.intermediate,
                              .activation = model.activation,
                              .weight_on = model.weight_on,
                              .router = model.router},
                     .other_activations = declared.other_activations};
  stored.problem.experts = experts.store;
  stored.problem.weights = read_router(files, config, block, layer, *scheme.dtype);
  stored.problem.weights.merge(read_input_scales(experts, declared, scheme));
  if (model.shared_intermediate > 0) add_shared_expert(files, config, block, stored);
  stored.problem.params = to_params(stored.spec);
  return stored;
}

}  // namespace moecheck
