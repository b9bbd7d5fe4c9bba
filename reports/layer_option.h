#pragma once

#include <cstdint>

#include "reports/stored_names.h"

namespace moecheck {

// The columns of the matrix of kernels.
enum class LayerOption : uint8_t {
  Plain,
  Routing,
  ExpertParallel,
  TensorParallel,
  Bias,
  Clamp,
  OtherActivation,
  WeightPlace,
  Shared,
  Latent,
  ZeroExperts,
  OddSlots,
  NoTokens,
  QuantizedTokens,
  GroupedRows,
  Redundant,
};
constexpr auto stored_names(LayerOption /*any*/) {
  return name_list("plain", "router", "ep", "tp", "bias", "clamp", "activation", "weighting", "shared",
                   "latent", "zero", "slots", "empty", "sent", "grouped", "copies");
}

}  // namespace moecheck
