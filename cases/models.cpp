#include "cases/models.h"

#include <algorithm>
#include <cctype>

#include "reference/core/error.h"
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
  model.may_weigh_act = true;
  model.shared_scheme = "fp8_block";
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

// Returns the name in lower case, counting a key that was struck twice only once.
std::string letters_and_digits(std::string_view name) {
  std::string kept;
  for (const unsigned char typed : name) {
    const auto lower = static_cast<char>(std::tolower(typed));
    if (std::isalnum(typed) != 0 && !kept.ends_with(lower)) kept += lower;
  }
  return kept;
}

// Whether the two are the same but for punctuation, and for one letter that is missing or has changed places
// with the next.
bool is_slip_for(const std::string& typed, const std::string& name) {
  for (size_t at = 0; at < name.size(); ++at) {
    if (std::isalpha(static_cast<unsigned char>(name[at])) == 0) continue;
    std::string swapped = name;
    if (at + 1 < name.size()) std::swap(swapped[at], swapped[at + 1]);
    if (typed == swapped || typed == std::string(name).erase(at, 1)) return true;
  }
  return typed == name;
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

const Model* misspelt_model(std::string_view name) {
  const auto found = std::ranges::find_if(model_presets(), [&](const Model& model) {
    return is_slip_for(letters_and_digits(name), letters_and_digits(model.name));
  });
  return found != model_presets().end() ? &*found : nullptr;
}

const Model& find_model(std::string_view name) {
  std::vector<std::string> known;
  for (const Model& model : model_presets()) {
    if (same_name(model.name, name)) return model;
    known.push_back(model.name);
  }
  const Model* meant = misspelt_model(name);
  refuse("unknown model '{:.80}'; {} (known: {})", name,
         meant != nullptr ? fmt::format("did you mean '{}'?", meant->name) : "give --model its config.json",
         join(known, ", "));
}

}  // namespace moecheck
