#pragma once

#include <optional>

#include "reference/core/problem.h"
#include "reference/formats/scheme.h"
#include "reference/functions/activation.h"
#include "reference/routing/router.h"

namespace moecheck {

enum class WeightOn : uint8_t { Output, Gemm1, Input };
inline constexpr EnumNames<WeightOn, 3> kWeightOnNames{"weight_on", {"output", "gemm1", "input"}};

struct Rank {
  int64_t size = 1;
  int64_t index = 0;
  bool operator==(const Rank&) const = default;
};

// The parameters of a `moe_layer` (docs/ops.md), typed.
struct LayerSpec {
  Scheme scheme;
  int64_t experts = 0;  // routed, over all ranks
  int64_t top_k = 0;
  int64_t hidden = 0;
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

  int64_t gemm1_width() const { return activation.gated ? 2 * intermediate : intermediate; }
  bool operator==(const LayerSpec&) const = default;
};

Params to_params(const LayerSpec& spec);  // "op" included
LayerSpec layer_spec_from_params(const Params& params);

// The spec of a whole problem. Sizes that its parameters leave out are read from its tensors, and tensors
// that are missing, unknown or of the wrong type or shape are refused.
LayerSpec layer_spec(const Problem& problem);

class TypeChecker;

// Ticks off the tensors that a router reads, x excepted.
void check_router_tensors(TypeChecker& checker, const Problem& problem, int64_t tokens, int64_t experts,
                          int64_t top_k, int64_t hidden);

}  // namespace moecheck
