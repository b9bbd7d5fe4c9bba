#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/ops/problem.h"

namespace moecheck {

// A model's MoE layer, unsharded and without weights.
struct Model {
  std::string name;
  int64_t experts = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  Router router;  // holds top_k
  Activation activation;
  WeightOn weight_on = WeightOn::Output;
  bool may_weigh_act = false;       // its own code does, and servers weigh the output
  int64_t shared_intermediate = 0;  // 0: no shared expert
  bool shared_gate = false;
  bool selection_bias = false;      // "bias"
  bool router_bias = false;         // "router_bias"
  bool expert_biases = false;       // "b13" and "b2"
  int64_t latent = 0;               // the routed experts' width; 0: as `hidden`, with no projections
  std::optional<float> latent_eps;  // of an RMS norm before the projection back to `hidden`
  int64_t zero_experts = 0;
  bool expert_scale = false;          // "expert_scale"
  std::optional<float> shared_limit;  // the shared expert's own; 0: it has none
  int64_t vocabulary = 0;             // of routing by token id; 0: none

  // The formats, as released.
  std::string scheme = "bf16";
  std::string shared_scheme;  // empty: as `scheme`
  const Format* dtype = &kBf16;
  int64_t group_size = 0;         // 0: the scheme's default
  int64_t shared_group_size = 0;  // 0: as the routed experts' in their scheme, and else the default
  bool zero_points = false;
  bool static_scales = false;
};

inline constexpr Activation kGptOssActivation{.alpha = 1.702F, .beta = 1, .limit = 7.0F};

const std::vector<Model>& model_presets();
// Refuses an unknown name, and suggests what misspelt_model() finds.
const Model& find_model(std::string_view name);
// The preset that `name` is a slip of the fingers for, if any. A name with another number or another letter
// is another model, with another layer, however close the spelling.
const Model* misspelt_model(std::string_view name);

// Reads a model from a Hugging Face config.json, the folder that has it, or OWNER/NAME in the Hugging Face
// cache. The model is named by its `model_type`. Where layers differ, this takes the first with quantized
// experts and a router that does not go by token id.
Model model_from_config(const std::filesystem::path& path);

}  // namespace moecheck
