#include "cases/checkpoints/families.h"

#include "cases/files/text_encoding.h"
#include "cases/models.h"

namespace moecheck {
namespace {

constexpr Projections kNumbered{"w1", "w3", "w2"};

constexpr Family qwen(std::string_view model_types, LayerRule layers, std::optional<bool> norm_topk_prob,
                      SharedRule shared, FusedLayout fused = FusedLayout::Plain) {
  return {.model_types = model_types,
          .router = "qwen3",
          .layers = layers,
          .norm_topk_prob = norm_topk_prob,
          .fused = fused,
          .shared = shared,
          .shared_module = "shared_expert"};
}

constexpr auto kFamilies = std::to_array<Family>({
    {.model_types = "mixtral",
     .router = "mixtral",
     .width_key = "intermediate_size",
     .block = "block_sparse_moe",
     .projections = kNumbered},
    {.model_types = "olmoe",
     .router = "renormalize",
     .width_key = "intermediate_size",
     .norm_topk_prob = false},
    qwen("qwen2_moe", LayerRule::SparseStep, false, SharedRule::Gated),
    qwen("qwen3_moe", LayerRule::SparseStep, false, SharedRule::None),
    qwen("qwen3_next", LayerRule::SparseStep, true, SharedRule::Gated),
    qwen("qwen3_vl_moe,qwen3_vl_moe_text", LayerRule::SparseStep, {}, SharedRule::None, FusedLayout::Either),
    qwen("qwen3_5_moe,qwen3_5_moe_text", LayerRule::All, {}, SharedRule::Gated, FusedLayout::Either),
    {.model_types = "deepseek_v3,deepseek_v32,kimi_k2,kimi_k25,glm4_moe,glm_moe_dsa",
     .router = "deepseek-v3",
     .layers = LayerRule::AfterDense,
     .norm_topk_prob = true,
     .scoring_func = "sigmoid",
     .grouped = true,
     .selection_bias = "e_score_correction_bias",
     .shared = SharedRule::Counted,
     .shared_module = "shared_experts"},
    {.model_types = "deepseek_v4",
     .router = "deepseek-v4",
     .scoring_func = "sqrtsoftplus",
     .hash_layers = true,
     .activation = {.limit = 10.0F},
     .block = "ffn",
     .selection_bias = "bias",
     .projections = kNumbered,
     .shared = SharedRule::One,
     .shared_module = "shared_experts"},
    {.model_types = "llama4,llama4_text",
     .router = "llama4",
     .width_key = "intermediate_size",
     .layers = LayerRule::Interleaved,
     .weight_on = WeightOn::Input,
     .block = "feed_forward",
     .router_module = "router",
     .fused = FusedLayout::Transposed,
     .shared = SharedRule::One,
     .shared_module = "shared_expert"},
    {.model_types = "gpt_oss",
     .router = "gpt-oss",
     .width_key = "intermediate_size",
     .activation = kGptOssActivation,
     .expert_biases = true,
     .router_module = "router",
     .fused = FusedLayout::Interleaved},
});

}  // namespace

const Family& find_family(std::string_view model_type) {
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    for (const std::string& name : split_list(family.model_types)) {
      if (same_name(name, model_type)) return family;
      known.push_back(name);
    }
  }
  refuse_unknown("model_type", printable(model_type), known);
}

}  // namespace moecheck
