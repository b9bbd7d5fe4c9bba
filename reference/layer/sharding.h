// One rank's part of a whole layer.
#pragma once

#include "reference/layer/layer_spec.h"

namespace moecheck {

enum class Placement : uint8_t { Linear, RoundRobin };

// I32 [experts]: each expert's index on that rank, or -1.
Tensor make_expert_map(int64_t experts, Rank ep, Placement placement);

// An unsharded `moe_layer` problem as that rank gets it. Experts are cut only when they are asked for. The
// ranks' results sum to the whole layer's. Refuses sizes that do not divide, or that split a scale block.
Problem shard_layer(const Problem& whole, Rank tp, Rank ep, Placement placement = Placement::Linear);

}  // namespace moecheck
