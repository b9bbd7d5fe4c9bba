#include "cases/checkpoints/stored_layer.h"

#include <algorithm>
#include <cmath>

#include "cases/checkpoints/family_row.h"
#include "cases/checkpoints/module_names.h"
#include "cases/checkpoints/stored_experts.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

// Multi-token prediction heads, speech decoders and vision towers reuse the names of the language model's
// layers.
bool is_language_model(std::string_view prefix) {
  const auto names_other = [&](std::string_view word) { return prefix.find(word) != std::string_view::npos; };
  return (prefix.empty() || prefix.ends_with('.')) &&
         std::ranges::none_of(std::array{"mtp", "talker", "vision", "visual"}, names_other);
}

// The MoE block's name with its final dot, found by its router.
std::string find_block(const WeightFiles& files, const Family& family, int64_t layer) {
  const std::string block = block_name(family, family.block, layer);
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

// Returns the configuration with the family's other names, if the files have its router and its shared expert
// under those.
ModelConfig as_stored(ModelConfig config, const WeightFiles& files, int64_t layer) {
  if (config.family->resaved.is_null()) return config;
  const Family other = as_resaved(*config.family);
  const std::string block = block_name(other, other.block, layer);
  const auto has = [&](const std::string& module) {
    return !files.names_ending_in(module + ".weight").empty();
  };
  const std::string shared_gate =
      part_of_block(block, other.shared_module) + "." + other.shared_projections.front();
  if (has(block + other.router_module) && (config.model.shared_intermediate == 0 || has(shared_gate)))
    config.family = std::make_shared<const Family>(other);
  return config;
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
  const int64_t experts = model.experts + model.zero_experts;
  const std::string module = fmt::format("{}{}.", block, config.family->router_module);
  const bool in_dtype = files.get(module + "weight").type.dtype == dtype.storage;
  TensorMap tensors{
      {"router_weight", files.floats(module + "weight", {experts, model.hidden}, in_dtype ? dtype : kF32)}};
  if (model.router_bias) tensors["router_bias"] = files.floats(module + "bias", {experts});
  if (model.expert_scale)
    tensors["expert_scale"] = files.floats(part_of_block(block, config.family->expert_scale), {experts});
  if (config.layers.hashed.contains(layer)) {
    tensors["tid2eid"] = read_hash_table(files, module + "tid2eid", model);
  } else if (model.selection_bias) {
    const std::string name = part_of_block(block, config.family->selection_bias);
    const bool is_row = files.get(name).type.shape == Shape{1, experts};
    tensors["bias"] = files.floats(name, is_row ? Shape{1, experts} : Shape{experts}).reshaped({experts});
  }
  return tensors;
}

// It takes "router_weight" out of the layer's tensors.
NormedRouter take_normed_router(WeightFiles& files, const ModelConfig& config, const std::string& block,
                                TensorMap& tensors) {
  const int64_t hidden = config.model.hidden;
  const std::vector<float> gains =
      to_floats(files.floats(part_of_block(block, config.family->router_norm), {hidden}));
  const Tensor weight = tensors.extract("router_weight").mapped();
  std::vector<float> values = to_floats(weight);
  const float root = std::sqrt(static_cast<float>(hidden));
  for (size_t i = 0; i < values.size(); ++i) values[i] *= gains[i % hidden] / root;
  return {f32_tensor(weight.shape(), values), config.router_norm_eps};
}

// The declared format, with the dtype of 16-bit tensors for its scheme. Tensors that contradict it are
// refused, as `--model` would give another layer for the same folder.
LinearFormat reconcile(const StoredExperts& experts, LinearFormat declared) {
  const Quantization weights = find_scheme(experts.scheme).weights;
  if (declared.may_be_fp4 && weights == find_scheme("mxfp4_a8").weights) return {.scheme = "mxfp4_a8"};
  if (!weights.scaled() && (experts.x_scale || declared.static_scales)) {
    refuse(
        "static input scales need a checkpoint that was quantized with them, but '{}' is {}; drop the "
        "static quantization from it and use --scheme, which has dynamic scales",
        printable(experts.module), experts.scheme);
  }
  if (declared.scheme.empty() ? weights.scaled() : find_scheme(declared.scheme).weights != weights) {
    refuse(
        "its configuration declares {}, but '{}' is stored as {}; take both from the same release, or "
        "correct "
        "'quantization_config' and its list of ignored modules",
        to_string(declared), printable(experts.module), experts.scheme);
  }
  if (declared.scheme.empty()) declared.scheme = experts.scheme;
  return declared;
}

// Empty if no scheme would use its input scales.
std::string_view calibrated_format(const StoredExperts& experts, const LinearFormat& format) {
  const Scheme scheme = find_scheme(format.scheme);
  if (format.static_scales) return activation_format_name(scheme);
  if (!experts.x_scale || *experts.x_scale == 0) return "";
  if (format.packer == Packer::W4afp8) return "fp8_tensor";
  return scheme.weights.global_scale ? "nvfp4" : "";
}

TensorMap read_input_scales(const StoredExperts& experts) {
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
                       const LinearFormat& declared, StoredLayer& layer) {
  const StoredExperts shared = find_shared_expert(files, config, block, declared);
  const LinearFormat format = reconcile(shared, declared);
  const Format& dtype = *layer.spec.scheme.dtype;
  const bool dense = !find_scheme(format.scheme).weights.scaled();
  layer.spec.shared_scheme =
      find_scheme(dense ? dtype.name : format.scheme, {.dtype = &dtype, .group_size = format.group_size});
  if (layer.other_activations.empty() && !format.other_activations.empty()) {
    refuse("no scheme has its shared expert's {}", to_string(format));
  }
  for (const auto& [name, tensor] : shared.store->expert(0)) {
    layer.problem.weights["shared_" + name] = dense ? as_format(tensor, dtype) : tensor;
  }
  if (config.model.shared_gate) {
    layer.problem.weights["shared_gate"] =
        files.floats(block + "shared_expert_gate.weight", {1, config.model.hidden}, dtype);
  }
}

void add_latent_projections(WeightFiles& files, const ModelConfig& config, const std::string& block,
                            StoredLayer& layer) {
  const Model& model = config.model;
  const auto read = [&](size_t module, const Shape& shape) {
    return files.floats(part_of_block(block, config.family->latent_modules.at(module)) + ".weight", shape,
                        *layer.spec.scheme.dtype);
  };
  layer.spec.latent = {.model_hidden = model.hidden, .norm_eps = model.latent_eps};
  layer.problem.weights["latent_down"] = read(0, {model.latent, model.hidden});
  layer.problem.weights["latent_up"] = read(1, {model.hidden, model.latent});
  if (model.latent_eps) layer.problem.weights["latent_norm"] = read(2, {model.latent});
}

// The starts of the names of the layer's tensors. Without a block, they lie among attention's.
std::vector<std::string> layer_prefixes(const Family& family, const std::string& block) {
  std::vector<std::string> prefixes{part_of_block(block, family.shared_module) + "."};
  if (!family.block.empty()) prefixes.push_back(block);
  for (const std::string& module : {family.router_module, family.experts_module})
    prefixes.push_back(block + module + ".");
  return prefixes;
}

// A tensor that is there and goes unread, such as a bias or a shared expert, belongs to another layer.
void check_all_read(const WeightFiles& files, const Family& family, const std::string& block) {
  for (const std::string& prefix : layer_prefixes(family, block)) {
    for (const std::string& name : files.unread_names(prefix)) {
      const auto is_it = [&](const std::string& part) { return part_of_block(block, part) == name; };
      if (name.ends_with(".weight_shape") || std::ranges::any_of(family.unused_tensors, is_it)) continue;
      refuse(
          "the tensor '{}' is no part of the layer that config.json describes, and may change its arithmetic",
          printable(name));
    }
  }
}

}  // namespace

StoredLayer read_stored_layer(const std::filesystem::path& folder, const ModelConfig& described,
                              int64_t layer) {
  const Model model = described.with_limits_of(layer);
  const LayerFormats formats = described.formats(layer);
  WeightFiles files(folder);
  const ModelConfig config = as_stored(described, files, layer);
  const std::string block = find_block(files, *config.family, layer);
  files.require_shards(layer_prefixes(*config.family, block));
  const StoredExperts experts = find_routed_experts(files, config, block, formats.routed);
  const LinearFormat declared = reconcile(experts, formats.routed);
  // 16-bit weights say their own dtype, which config.json may leave out.
  const bool dense = !find_scheme(declared.scheme).weights.scaled();
  const Scheme scheme = find_scheme(
      declared.scheme, {.dtype = dense ? nullptr : model.dtype, .group_size = declared.group_size});
  if (config.states_dtype && scheme.dtype != model.dtype) {
    refuse("its configuration's 'dtype' is {}, but '{}' is stored as {}; correct the 'dtype'",
           model.dtype->name, printable(experts.module), scheme.name);
  }

  StoredLayer stored{.spec = {.scheme = scheme,
                              .experts = model.experts,
                              .top_k = model.router.top_k,
                              .hidden = routed_hidden(model),
                              .intermediate = model.intermediate,
                              .activation = model.activation,
                              .weight_on = model.weight_on,
                              .router = model.router,
                              .zero_experts = model.zero_experts,
                              .shared_limit = model.shared_limit},
                     .other_activations = declared.other_activations.empty() ? "" : to_string(declared)};
  stored.problem.experts = experts.store;
  stored.problem.weights = read_router(files, config, block, layer, *scheme.dtype);
  if (!config.family->router_norm.empty())
    stored.normed_router = take_normed_router(files, config, block, stored.problem.weights);
  stored.calibrated_format = calibrated_format(experts, declared);
  if (!stored.calibrated_format.empty()) stored.input_scales = read_input_scales(experts);
  if (formats.shared) add_shared_expert(files, config, block, *formats.shared, stored);
  if (model.latent > 0) add_latent_projections(files, config, block, stored);
  check_all_read(files, *config.family, block);
  check_options(stored.spec);
  stored.problem.op = stored.spec;
  return stored;
}

}  // namespace moecheck
