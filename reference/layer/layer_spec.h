#pragma once

#include <optional>

#include "reference/formats/scheme.h"
#include "reference/functions/activation.h"
#include "reference/layer/packing.h"
#include "reference/routing/router.h"

namespace moecheck {

enum class WeightOn : uint8_t { Output, Gemm1, Input, Act };
inline constexpr EnumNames<WeightOn, 4> kWeightOnNames{"weight_on", {"output", "gemm1", "input", "act"}};

struct Rank {
  int64_t size = 1;
  int64_t index = 0;
  bool operator==(const Rank&) const = default;
};

enum class Placement : uint8_t { Linear, RoundRobin };
inline constexpr EnumNames<Placement, 2> kPlacementNames{"placement", {"linear", "round_robin"}};

// How the tokens lie on the ranks.
enum class Spread : uint8_t { Even, Ramp, Gap, Last };
inline constexpr EnumNames<Spread, 4> kSpreadNames{"spread", {"even", "ramp", "gap", "last"}};

// What a dynamic per-tensor scale covers: the rows of all ranks, or those that a rank's own experts get.
enum class RankScales : uint8_t { None, Common, Own };
inline constexpr EnumNames<RankScales, 3> kRankScalesNames{"rank_scales", {"none", "common", "own"}};

// A layer that runs on several ranks at once, which exchange their tokens.
struct Collective {
  int64_t ranks = 1;
  Placement placement = Placement::Linear;
  std::optional<Spread> spread = Spread::Even;  // absent in one rank's own call
  RankScales scales = RankScales::None;
  bool operator==(const Collective&) const = default;
};

// The routed experts work in a narrower width than the model, between two projections.
struct Latent {
  int64_t model_hidden = 0;
  std::optional<float> norm_eps;  // of an RMS norm before the way up
  bool bias = false;              // on both projections
  bool operator==(const Latent&) const = default;
};

// The format in which the tokens travel to their experts.
enum class Dispatch : uint8_t { Plain, Fp8 };
inline constexpr EnumNames<Dispatch, 2> kDispatchNames{"dispatch", {"plain", "fp8"}};

// How a token's row picks one of an expert's copies.
enum class ReplicaChoice : uint8_t { Hash, Cycle };
inline constexpr EnumNames<ReplicaChoice, 2> kReplicaChoiceNames{"replica_choice", {"hash", "cycle"}};

// The parameters of a `moe_layer` (docs/ops.md), typed.
struct LayerSpec {
  Scheme scheme;
  int64_t experts = 0;  // routed, over all ranks
  int64_t top_k = 0;
  int64_t hidden = 0;        // of the routed experts: the parameter "latent", if there is one
  int64_t intermediate = 0;  // on this rank
  Activation activation;
  WeightOn weight_on = WeightOn::Output;
  std::optional<Router> router;         // absent when routing is given
  std::optional<Scheme> shared_scheme;  // present with a shared expert
  bool shared_fused = false;
  bool unsummed = false;
  Rank tp;
  Rank ep;
  std::optional<int64_t> capacity;
  std::optional<Collective> collective;
  float routed_scale = 1;  // multiplies the sum over routes

  std::optional<Latent> latent;
  int64_t zero_experts = 0;           // have the ids after the routed experts', and return their input
  std::optional<float> shared_limit;  // a separate shared expert's own; 0: it has none
  // With these two, a kernel gets the call in another form: see reference/exchange/kernel_form.h.
  Packing packing;
  bool quantized_x = false;
  Dispatch dispatch = Dispatch::Plain;
  int64_t redundant = 0;  // copies of experts
  ReplicaChoice replica_choice = ReplicaChoice::Hash;

  // The ids that name an expert, and so the outputs of a router.
  int64_t routable_experts() const { return experts + zero_experts; }
  // The number of experts that have weights, over all ranks.
  int64_t physical_experts() const { return experts + redundant; }
  RankScales rank_scales() const { return collective ? collective->scales : RankScales::None; }
  // Zero experts need no weights, so of the ranks that share a sum only the first runs them.
  bool runs_zero_experts() const { return zero_experts > 0 && tp.index == 0 && ep.index == 0; }
  Activation shared_activation() const;
  // The width of x and out, the router and a separate shared expert.
  int64_t model_hidden() const { return latent ? latent->model_hidden : hidden; }
  int64_t gemm1_width() const { return activation.gated ? 2 * intermediate : intermediate; }
  // The multiplications of one route through an expert.
  double route_products() const {
    return static_cast<double>(hidden) * static_cast<double>(gemm1_width() + intermediate);
  }
  bool operator==(const LayerSpec&) const = default;
};

// Whether the experts' kernel gets x itself, with a row for each token.
inline bool takes_plain_tokens(const LayerSpec& spec) {
  return !spec.packing.grouped() && !spec.quantized_x && spec.dispatch == Dispatch::Plain;
}

// A shared expert in another scheme keeps the layer's dtype, and its kind of FP8 where it has the choice.
Scheme find_shared_scheme(std::string_view name, const Scheme& routed, int64_t group_size = 0);
// Refuses options that do not go together.
void check_options(const LayerSpec& spec);

// The features that a backend must declare to get this layer.
std::vector<std::string> features_of(const LayerSpec& spec);
std::vector<std::string> all_layer_features();

Params to_params(const LayerSpec& spec);
LayerSpec layer_spec_from_params(const Params& params);
// Every key that it reads, those of the router excepted.
std::vector<std::string> layer_parameter_names();

}  // namespace moecheck
