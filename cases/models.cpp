#include "cases/models.h"

#include "reference/routing/named_routers.h"

namespace moecheck {
namespace {

struct Sizes {
  int64_t hidden;
  int64_t intermediate;
  int64_t experts;
  int64_t top_k;
  int64_t shared = 0;
};

Model preset(std::string name, std::string_view router, const Sizes& sizes, std::string scheme = "bf16") {
  const NamedRouter& named = find_router(router);
  Model model{.name = std::move(name),
              .experts = sizes.experts,
              .hidden = sizes.hidden,
              .intermediate = sizes.intermediate,
              .router = named.router,
              .shared_intermediate = sizes.shared,
              .selection_bias = named.bias,
              .router_bias = named.router_bias,
              .scheme = std::move(scheme)};
  model.router.top_k = sizes.top_k;
  return model;
}

Model scaled(float scale, Model model) {
  model.router.scale = scale;
  return model;
}

Model qwen_next(std::string name, const Sizes& sizes) {
  Model model = preset(std::move(name), "qwen3", sizes);
  model.shared_gate = true;
  return model;
}

Model deepseek_v4(std::string name, const Sizes& sizes) {
  Model model = preset(std::move(name), "deepseek-v4", sizes, "mxfp4_a8");
  model.activation.limit = 10;
  return model;
}

Model llama4(std::string name, int64_t experts) {
  Model model = preset(std::move(name), "llama4", {5120, 8192, experts, 1, 8192});
  model.weight_on = WeightOn::Input;
  return model;
}

Model gpt_oss(std::string name, int64_t experts) {
  Model model = preset(std::move(name), "gpt-oss", {2880, 2880, experts, 4}, "mxfp4_a16");
  model.activation = kGptOssActivation;
  model.expert_biases = true;
  return model;
}

}  // namespace

// From the released config.json files; those of Qwen3-Next and GLM-4.5 from their training recipes and
// transformers' defaults. Generated case lines depend on these values, so they never change.
const std::vector<Model>& model_presets() {
  static const std::vector<Model> presets{
      preset("mixtral-8x7b", "mixtral", {4096, 14336, 8, 2}),
      preset("qwen3-30b-a3b", "qwen3", {2048, 768, 128, 8}),
      preset("qwen3-235b-a22b", "qwen3", {4096, 1536, 128, 8}),
      qwen_next("qwen3-next-80b-a3b", {2048, 512, 512, 10, 512}),
      qwen_next("qwen3.5-397b-a17b", {4096, 1024, 512, 10, 1024}),
      preset("deepseek-v3", "deepseek-v3", {7168, 2048, 256, 8, 2048}, "fp8_block"),
      preset("deepseek-r1", "deepseek-v3", {7168, 2048, 256, 8, 2048}, "fp8_block"),
      preset("deepseek-v3.2", "deepseek-v3", {7168, 2048, 256, 8, 2048}, "fp8_block"),
      deepseek_v4("deepseek-v4-flash", {4096, 2048, 256, 6, 2048}),
      scaled(2.5F, deepseek_v4("deepseek-v4-pro", {7168, 3072, 384, 6, 3072})),
      preset("kimi-k2", "kimi-k2", {7168, 2048, 384, 8, 2048}, "fp8_block"),
      scaled(2.5F, preset("glm-4.5", "kimi-k2", {5120, 1536, 160, 8, 1536})),
      scaled(1, preset("glm-4.5-air", "kimi-k2", {4096, 1408, 128, 8, 1408})),
      scaled(2.5F, preset("glm-5", "kimi-k2", {6144, 2048, 256, 8, 2048})),
      llama4("llama-4-scout", 16),
      llama4("llama-4-maverick", 128),
      gpt_oss("gpt-oss-20b", 32),
      gpt_oss("gpt-oss-120b", 128),
      preset("olmoe-1b-7b", "softmax", {2048, 1024, 64, 8}),
  };
  return presets;
}

const Model& find_model(std::string_view name) { return find_by_name(model_presets(), name, "model"); }

}  // namespace moecheck
