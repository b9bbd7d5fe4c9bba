#include "cases/checkpoints/model_config.h"

#include "cases/files/about_file.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

constexpr int64_t kLargestWidth = 1 << 20;

Router read_router(const ConfigKeys& keys, const Family& family, int64_t experts, int64_t zero_experts) {
  Router router = family.router;
  router.top_k = keys.size("num_experts_per_tok", 1, experts);
  if (router.post == Normalization::Sum && !keys.flag("norm_topk_prob")) {
    router.post = Normalization::None;
    router.eps = 0;
  }
  router.n_group = keys.size("n_group", 1, experts);
  router.topk_group = keys.size("topk_group", 1, router.n_group);
  if (!keys.is_fixed("topk_method")) {
    constexpr EnumNames<bool, 2> kIsGrouped{"topk_method", {"greedy", "group_limited_greedy"}};
    // transformers then ignores the groups, and vLLM does not.
    if (!kIsGrouped.parse(printable(keys.text("topk_method"))) && router.topk_group != router.n_group)
      refuse("'topk_method' is greedy, but 'topk_group' keeps only some of the groups");
  }
  // With one group these two have no effect, and their defaults keep the printed line short.
  if (router.n_group == 1) {
    router.group_score = Router{}.group_score;
    router.mask = Router{}.mask;
  }
  router.scale = keys.positive("routed_scaling_factor");
  if (!keys.is_fixed("use_routing_bias") && !keys.flag("use_routing_bias"))
    refuse("'{}' is false, which is not supported for this model_type", keys.name("use_routing_bias"));
  if (router.score == Score::SparseMixer) router.eps = keys.number("router_jitter");
  check_router(router, experts + zero_experts);
  return router;
}

Activation read_activation(const ConfigKeys& keys, const Family& family) {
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
                                                       {"relu2", ActivationKind::Relu2},
                                                       {"situ", ActivationKind::Situ}});
  Activation activation = family.activation;
  activation.kind =
      find_by_name(kFunctions, printable(keys.text("hidden_act")), keys.name("hidden_act")).kind;
  activation.alpha = keys.positive("swiglu_alpha");
  if (activation.kind == ActivationKind::Situ) {
    activation.alpha = keys.positive("situ_alpha");
    activation.beta = keys.positive("situ_beta");
  }
  if (!keys.is_fixed("swiglu_limit") || !keys.json("swiglu_limit").is_null()) {
    if (keys.is_null("swiglu_limit")) refuse("'swiglu_limit' is null, but this model_type has a limit");
    activation.limit = keys.positive("swiglu_limit");
  }
  return activation;
}

// Several shared experts are one wider one.
int64_t read_shared_width(const ConfigKeys& keys, const Family& family, int64_t routed_width) {
  constexpr std::string_view kWidth = "shared_expert_intermediate_size";
  // A family that fixes the key at 0 has no such key, and its shared experts are as wide as the routed ones.
  const bool has_own_width =
      keys.is_fixed(kWidth)
          ? !same_value(keys.json(kWidth), 0)
          : !keys.json(kWidth).is_null() || family.keys.find(kWidth)->second.use == KeyRule::Use::Required;
  const int64_t width = has_own_width ? keys.size(kWidth, 0, kLargestWidth) : routed_width;
  if (width == 0 || (!keys.is_fixed("n_shared_experts") && keys.is_null("n_shared_experts"))) return 0;
  return width * keys.size("n_shared_experts", 0, kLargestWidth / width);
}

Model read_model(const ConfigKeys& keys, const Family& family) {
  Model model{.experts = keys.size("num_experts", 1, kLargestCount),
              .hidden = keys.size("hidden_size", 1, kLargestWidth),
              .intermediate = keys.size("moe_intermediate_size", 1, kLargestWidth)};
  if (!keys.json("latent_size").is_null()) {
    model.latent = keys.size("latent_size", 1, model.hidden);
    if (!keys.json("latent_norm").is_null() && keys.flag("latent_norm"))
      model.latent_eps = keys.positive("latent_eps");
  }
  if (!keys.is_fixed("zero_experts") && !keys.is_null("zero_experts"))
    model.zero_experts = keys.size("zero_experts", 0, kLargestCount);
  model.router = read_router(keys, family, model.experts, model.zero_experts);
  model.expert_scale = !family.expert_scale.empty();
  model.activation = read_activation(keys, family);
  model.weight_on = family.weight_on;
  model.shared_intermediate = read_shared_width(keys, family, model.intermediate);
  if (model.shared_intermediate > 0 && !keys.json("shared_combination").is_null() &&
      keys.text("shared_combination") != "sum") {
    refuse("'{}' is '{}', which needs a weight on the shared expert that moecheck's layer lacks",
           keys.name("shared_combination"), printable(keys.text("shared_combination")));
  }
  model.shared_gate = family.shared_gate && model.shared_intermediate > 0;
  if (family.shared_unclamped && model.shared_intermediate > 0 && model.activation.limit)
    model.shared_limit = 0;
  model.selection_bias = !family.selection_bias.empty();
  model.router_bias = family.router_bias;
  model.expert_biases = family.expert_biases;
  return model;
}

// An omni model's language model is its thinker's.
const Json* language_part(const Json& root) {
  for (const char* name : {"text_config", "thinker_config.text_config"}) {
    if (const Json* part = find_key(root, name); part != nullptr && !part->is_null()) return part;
  }
  return &root;
}

ModelConfig read_config(const Json& root, const std::filesystem::path& folder, const Families& families) {
  const Json& text = *language_part(root);
  Params inherited = scalar_members(root);
  inherited.merge(scalar_members(text));
  const std::string model_type = inherited.text("model_type", "");
  ModelConfig config{.family = families.find(model_type, text)};
  const Family& family = *config.family;
  if (!family.needs.empty()) {
    refuse("{} needs {}, which moecheck's layer lacks; a case line can give its experts' shapes",
           model_type.empty() ? "this model" : fmt::format("the model_type '{}'", printable(model_type)),
           printable(family.needs));
  }
  const ConfigKeys keys(text, family);

  config.model = read_model(keys, family);
  check_unknown_keys(root, text, family);
  config.model.name = model_type;
  const std::string dtype = inherited.text("dtype", inherited.text("torch_dtype", ""));
  if (same_name(dtype, "float16")) config.model.dtype = &kFp16;
  config.states_dtype = same_name(dtype, "float16") || same_name(dtype, "bfloat16");
  if (!config.states_dtype) config.other_dtype = printable(dtype);
  if (keys.is_given("vocab_size")) config.vocabulary = keys.size("vocab_size", 1, kLargestWidth);
  if (!family.router_norm.empty()) config.router_norm_eps = keys.positive("router_norm_eps");
  config.layers = read_moe_layers(keys);
  config.clamps = LayerClamps(keys, config.layers.count);
  config.quantization = QuantConfig(root, text, folder, family);
  return config;
}

}  // namespace

ModelConfig read_model_config(const std::filesystem::path& path) {
  const Families families = Families::load();
  const Json root = read_json_file(path);
  return about_file(path, [&] { return read_config(root, path.parent_path(), families); });
}

}  // namespace moecheck
