#include "cases/checkpoints/model_config.h"

#include "cases/files/about_file.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

constexpr int64_t kLargestWidth = 1 << 20;

Router read_router(const ConfigKeys& keys, const Family& family, int64_t experts) {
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
  check_router(router, experts);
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
                                                       {"relu2", ActivationKind::Relu2}});
  Activation activation = family.activation;
  activation.kind =
      find_by_name(kFunctions, printable(keys.text("hidden_act")), keys.name("hidden_act")).kind;
  activation.alpha = keys.positive("swiglu_alpha");
  if (!keys.is_fixed("swiglu_limit")) {
    if (keys.is_null("swiglu_limit")) refuse("'swiglu_limit' is null, but this model_type has a limit");
    activation.limit = keys.positive("swiglu_limit");
  }
  return activation;
}

// Several shared experts are one wider one.
int64_t read_shared_width(const ConfigKeys& keys, const Family& family, int64_t routed_width) {
  constexpr std::string_view kWidth = "shared_expert_intermediate_size";
  const bool has_own_width =
      !keys.is_fixed(kWidth) &&
      (keys.is_given(kWidth) || family.keys.find(kWidth)->second.use == KeyRule::Use::Required);
  const int64_t width = has_own_width ? keys.size(kWidth, 0, kLargestWidth) : routed_width;
  if (width == 0 || (!keys.is_fixed("n_shared_experts") && keys.is_null("n_shared_experts"))) return 0;
  return width * keys.size("n_shared_experts", 0, kLargestWidth / width);
}

Model read_model(const ConfigKeys& keys, const Family& family) {
  if (keys.is_given("latent_size")) {
    refuse(
        "'{0}' puts the experts between two projections, which are not read from a config yet; give a case "
        "line with latent={1}",
        keys.name("latent_size"), keys.size("latent_size", 1, kLargestWidth));
  }
  Model model{.experts = keys.size("num_experts", 1, kLargestCount),
              .hidden = keys.size("hidden_size", 1, kLargestWidth),
              .intermediate = keys.size("moe_intermediate_size", 1, kLargestWidth)};
  model.router = read_router(keys, family, model.experts);
  model.activation = read_activation(keys, family);
  model.weight_on = family.weight_on;
  model.shared_intermediate = read_shared_width(keys, family, model.intermediate);
  model.shared_gate = family.shared_gate && model.shared_intermediate > 0;
  model.selection_bias = !family.selection_bias.empty();
  model.router_bias = family.router_bias;
  model.expert_biases = family.expert_biases;
  return model;
}

ModelConfig read_config(const Json& root, const std::filesystem::path& folder) {
  const Json& text = member(root, "text_config").is_null() ? root : member(root, "text_config");
  Params inherited = scalar_members(root);
  inherited.merge(scalar_members(text));
  if (!inherited.has("model_type")) refuse("it has no 'model_type', so it is not a Hugging Face config.json");
  const Family& family = find_family(inherited.text("model_type"));
  const ConfigKeys keys(text, family);

  ModelConfig config{.model = read_model(keys, family), .family = &family};
  check_unknown_keys(root, text, family);
  config.model.name = inherited.text("model_type");
  const std::string dtype = inherited.text("dtype", inherited.text("torch_dtype", ""));
  if (same_name(dtype, "float16")) config.model.dtype = &kFp16;
  config.states_dtype = same_name(dtype, "float16") || same_name(dtype, "bfloat16");
  if (!config.states_dtype) config.other_dtype = printable(dtype);
  if (keys.is_given("vocab_size")) config.vocabulary = keys.size("vocab_size", 1, kLargestWidth);
  config.layers = read_moe_layers(keys);
  config.quantization = QuantConfig(root, text, folder, family);
  return config;
}

}  // namespace

ModelConfig read_model_config(const std::filesystem::path& path) {
  const Json root = read_json_file(path);
  return about_file(path, [&] { return read_config(root, path.parent_path()); });
}

}  // namespace moecheck
