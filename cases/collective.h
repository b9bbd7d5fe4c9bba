// Which layers can be collective cases.
#pragma once

#include "reference/layer/sharding.h"

namespace moecheck {

inline constexpr int64_t kMostCollectiveRanks = 256;

// Refuses a layer that cannot be spread over those ranks.
void check_collective(const LayerSpec& spec, bool static_scales, const Collective& collective);
// The same for a layer that has its `collective`.
void check_collective(const Problem& problem);

}  // namespace moecheck
