// What each model family calls things, in its config.json and in its weight files (transformers 5.17).
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "reference/layer/layer_spec.h"

namespace moecheck {

// Which layers are MoE layers.
enum class LayerRule : uint8_t {
  All,
  SparseStep,   // mlp_only_layers and decoder_sparse_step
  AfterDense,   // first_k_dense_replace and moe_layer_freq
  Interleaved,  // moe_layers, or else interleave_moe_layer_step
};

enum class SharedRule : uint8_t {
  None,
  One,      // as wide as a routed expert
  Counted,  // n_shared_experts times as wide
  Gated,    // shared_expert_intermediate_size, behind a sigmoid gate
};

// How `experts.gate_up_proj` and `experts.down_proj` hold all experts, in files that have them.
enum class FusedLayout : uint8_t {
  Plain,        // [E,2I,H] and [E,H,I], gate first
  Transposed,   // [E,H,2I] and [E,I,H], gate first
  Interleaved,  // transposed, with gate and up alternating
  Either,       // plain or transposed, which the two shapes together always tell
};

using Projections = std::array<std::string_view, 3>;  // gate, up, down

struct Family {
  std::string_view model_types;  // with commas
  std::string_view router;       // a named router
  std::string_view width_key = "moe_intermediate_size";
  LayerRule layers = LayerRule::All;
  std::optional<bool> norm_topk_prob;  // that key's default; none: the family has no such key
  std::string_view scoring_func;       // the only value that this key may have
  bool grouped = false;                // needs n_group, topk_group and routed_scaling_factor
  bool hash_layers = false;
  Activation activation;  // with a limit, the family takes swiglu_limit
  WeightOn weight_on = WeightOn::Output;
  bool expert_biases = false;

  std::string_view block = "mlp";
  std::string_view router_module = "gate";
  std::string_view selection_bias;  // under the router's module
  Projections projections = {"gate_proj", "up_proj", "down_proj"};
  FusedLayout fused = FusedLayout::Plain;
  SharedRule shared = SharedRule::None;
  std::string_view shared_module;
};

// Refuses an unknown `model_type`, and lists the known ones.
const Family& find_family(std::string_view model_type);

}  // namespace moecheck
