#include "cases/checkpoints/model_config.h"

#include <algorithm>
#include <cmath>

#include "cases/files/about_file.h"
#include "cases/files/find_cases.h"
#include "cases/files/text_encoding.h"
#include "reference/routing/named_routers.h"

namespace moecheck {
namespace {

constexpr int64_t kLargestCount = 1 << 16;  // of layers or experts
constexpr int64_t kLargestWidth = 1 << 20;

// The language model's part of a config.json.
class Keys {
 public:
  explicit Keys(const Json& json) : json_(json), scalars_(scalar_members(json)) {}

  const Json& json(std::string_view key) const { return json_[key]; }
  const Params& scalars() const { return scalars_; }

  int64_t size(std::string_view key, int64_t least, int64_t most,
               std::optional<int64_t> fallback = {}) const {
    const int64_t value = scalars_.integer(key, fallback);
    if (value < least || value > most)
      refuse("'{}' must be between {} and {}, not {}", key, least, most, value);
    return value;
  }

  float positive(std::string_view key, std::optional<double> fallback) const {
    const auto value = static_cast<float>(scalars_.real(key, fallback));
    if (!std::isfinite(value) || value <= 0) refuse("'{}' must be a positive number, not {}", key, value);
    return value;
  }

  std::set<int64_t> layer_list(std::string_view key) const {
    std::set<int64_t> layers;
    for (const Json& item : json_[key].items(key)) {
      layers.insert(params_from_json({Json::Object{{std::string(key), item}}}).integer(key));
    }
    return layers;
  }

  void require_text(std::string_view key, std::string_view only) const {
    const std::string value = scalars_.text(key, only);
    if (!same_name(value, only))
      refuse("'{}' is '{}', but this model_type has '{}'", key, printable(value), only);
  }

 private:
  const Json& json_;
  Params scalars_;
};

int64_t read_experts(const Keys& keys) {
  for (const char* key : {"n_routed_experts", "num_experts", "num_local_experts"}) {
    if (keys.scalars().has(key)) return keys.size(key, 1, kLargestCount);
  }
  refuse("it gives no number of experts: n_routed_experts, num_experts or num_local_experts");
}

Router read_router(const Keys& keys, const Family& family, int64_t experts) {
  Router router = find_router(family.router).router;
  router.top_k = keys.size("num_experts_per_tok", 1, experts);
  if (family.norm_topk_prob && !keys.scalars().flag("norm_topk_prob", family.norm_topk_prob)) {
    router.post = Normalization::None;
    router.eps = 0;
  }
  if (family.grouped) {
    router.n_group = keys.size("n_group", 1, experts);
    router.topk_group = keys.size("topk_group", 1, router.n_group);
  }
  if (!family.scoring_func.empty()) {
    keys.require_text("scoring_func", family.scoring_func);
    keys.require_text("topk_method", "noaux_tc");
    router.scale =
        keys.positive("routed_scaling_factor", family.grouped ? std::nullopt : std::optional(router.scale));
  }
  check_router(router, experts);
  return router;
}

Activation read_activation(const Keys& keys, const Family& family) {
  struct Function {
    std::string_view name;
    ActivationKind kind;
  };
  constexpr auto kFunctions = std::to_array<Function>({{"silu", ActivationKind::Silu},
                                                       {"swish", ActivationKind::Silu},
                                                       {"gelu", ActivationKind::Gelu},
                                                       {"gelu_new", ActivationKind::GeluTanh},
                                                       {"gelu_pytorch_tanh", ActivationKind::GeluTanh},
                                                       {"relu", ActivationKind::Relu},
                                                       {"relu2", ActivationKind::Relu2}});
  Activation activation = family.activation;
  activation.kind =
      find_by_name(kFunctions, printable(keys.scalars().text("hidden_act", "silu")), "hidden_act").kind;
  if (activation.limit) activation.limit = keys.positive("swiglu_limit", activation.limit);
  return activation;
}

int64_t read_shared_width(const Keys& keys, SharedRule rule, int64_t routed_width) {
  if (rule == SharedRule::Gated) return keys.size("shared_expert_intermediate_size", 0, kLargestWidth);
  if (rule == SharedRule::Counted)
    return routed_width * keys.size("n_shared_experts", 0, kLargestWidth / routed_width, 1);
  return rule == SharedRule::One ? routed_width : 0;
}

Model read_model(const Keys& keys, const Family& family) {
  Model model{.experts = read_experts(keys),
              .hidden = keys.size("hidden_size", 1, kLargestWidth),
              .intermediate = keys.size(family.width_key, 1, kLargestWidth)};
  model.router = read_router(keys, family, model.experts);
  model.activation = read_activation(keys, family);
  model.weight_on = family.weight_on;
  model.shared_intermediate = read_shared_width(keys, family.shared, model.intermediate);
  model.shared_gate = family.shared == SharedRule::Gated && model.shared_intermediate > 0;
  model.selection_bias = !family.selection_bias.empty();
  model.router_bias = find_router(family.router).router_bias;
  model.expert_biases = family.expert_biases;
  return model;
}

std::set<int64_t> read_moe_layers(const Keys& keys, LayerRule rule, int64_t layers) {
  std::set<int64_t> chosen;
  const auto every = [&](int64_t first, int64_t step) {
    for (int64_t layer = first; layer < layers; layer += step) chosen.insert(layer);
  };
  const auto step = [&](std::string_view key) { return keys.size(key, 1, kLargestCount, 1); };
  if (rule == LayerRule::All) {
    every(0, 1);
  } else if (rule == LayerRule::SparseStep) {
    every(step("decoder_sparse_step") - 1, step("decoder_sparse_step"));
    for (const int64_t dense : keys.layer_list("mlp_only_layers")) chosen.erase(dense);
  } else if (rule == LayerRule::AfterDense) {
    const int64_t dense = keys.size("first_k_dense_replace", 0, kLargestCount);
    every(round_up(dense, step("moe_layer_freq")), step("moe_layer_freq"));
  } else if (keys.json("moe_layers").is_null()) {
    every(step("interleave_moe_layer_step") - 1, step("interleave_moe_layer_step"));
  } else {
    chosen = keys.layer_list("moe_layers");
    std::erase_if(chosen, [&](int64_t layer) { return layer < 0 || layer >= layers; });
  }
  if (chosen.empty()) refuse("none of its {} layers is an MoE layer", layers);
  return chosen;
}

std::set<int64_t> read_hash_layers(const Keys& keys) {
  constexpr int64_t kDefaultHashLayers = 3;
  std::set<int64_t> layers;
  const Json::Array& types = keys.json("mlp_layer_types").items("'mlp_layer_types'");
  for (int64_t layer = 0; layer < std::ssize(types); ++layer) {
    const auto* type = types[layer].as<std::string>();
    if (type != nullptr && same_name(*type, "hash_moe")) layers.insert(layer);
  }
  const int64_t leading =
      types.empty() ? keys.size("num_hash_layers", 0, kLargestCount, kDefaultHashLayers) : 0;
  for (int64_t layer = 0; layer < leading; ++layer) layers.insert(layer);
  return layers;
}

// "0, 3-60"
std::string describe_ranges(const std::set<int64_t>& numbers) {
  std::vector<std::string> ranges;
  for (const int64_t number : numbers) {
    if (!numbers.contains(number - 1)) {
      ranges.push_back(std::to_string(number));
    } else if (!numbers.contains(number + 1)) {
      ranges.back() += fmt::format("-{}", number);
    }
  }
  return printable(join(ranges, ", "));
}

ModelConfig read_config(const Json& root, const std::filesystem::path& folder) {
  const Json& text = root["text_config"].is_null() ? root : root["text_config"];
  const Keys keys(text);
  Params inherited = scalar_members(root);
  inherited.merge(keys.scalars());
  if (!inherited.has("model_type")) refuse("it has no 'model_type', so it is not a Hugging Face config.json");
  const Family& family = find_family(inherited.text("model_type"));

  ModelConfig config{.model = read_model(keys, family), .family = &family};
  const std::string dtype = inherited.text("dtype", inherited.text("torch_dtype", ""));
  if (same_name(dtype, "float16")) config.dtype = &kFp16;
  config.layers = keys.size("num_hidden_layers", 1, kLargestCount);
  config.moe_layers = read_moe_layers(keys, family.layers, config.layers);
  if (family.hash_layers) config.hash_layers = read_hash_layers(keys);
  config.quantization = read_quant_config(root, text, folder);
  const std::vector<DeclaredScheme>& schemes = config.quantization.schemes;
  config.model.scheme = schemes.empty() ? std::string(config.dtype->name) : schemes.front().scheme;
  config.model.name = inherited.text("model_type");
  return config;
}

}  // namespace

int64_t ModelConfig::choose_layer(std::optional<int64_t> wanted) const {
  const int64_t layer = wanted.value_or(*moe_layers.begin());
  if (moe_layers.contains(layer)) return layer;
  refuse("layer {} {}; --layer can be {}", layer,
         layer >= 0 && layer < layers ? "is dense, not an MoE layer" : "does not exist",
         describe_ranges(moe_layers));
}

ModelConfig read_model_config(const std::filesystem::path& path) {
  const Json root = read_json_file(path);
  return about_file(path, [&] { return read_config(root, path.parent_path()); });
}

Model model_from_config(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error))
    return read_model_config(current_snapshot(path) / "config.json").model;
  // As in Qwen/Qwen3-30B-A3B, a model's name on the Hub.
  for (const Model& preset : model_presets()) {
    if (same_name(preset.name, path.filename().native()) && !std::filesystem::exists(path, error)) {
      refuse("{}: there is no such folder, and moecheck downloads nothing; did you mean the preset '{}'?",
             path.native(), preset.name);
    }
  }
  return read_model_config(path).model;
}

}  // namespace moecheck
