// Which layers can be collective cases.
#pragma once

#include "reference/layer/sharding.h"

namespace moecheck {

inline constexpr int64_t kMostCollectiveRanks = 256;

// Refuses a layer that cannot be spread over that many ranks.
void check_collective(const LayerSpec& spec, bool static_scales, int64_t ranks);
// The same for a layer that has its `collective`.
void check_collective(const Problem& problem);

}  // namespace moecheck
