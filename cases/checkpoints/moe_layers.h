#pragma once

#include <set>

#include "cases/checkpoints/config_keys.h"

namespace moecheck {

inline constexpr int64_t kLargestCount = 1 << 16;  // of layers or experts

// Which of a model's layers are MoE layers.
struct MoeLayers {
  int64_t count = 0;         // of all layers
  std::set<int64_t> sparse;  // never empty
  std::set<int64_t> hashed;  // those that route by token id

  // `wanted`, or else the first MoE layer. Refuses any other layer, and names those that would work.
  int64_t choose(std::optional<int64_t> wanted) const;
};

MoeLayers read_moe_layers(const ConfigKeys& keys);

}  // namespace moecheck
