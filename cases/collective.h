// The parameters that make a whole layer a collective case: `ranks`, `spread` and `placement`.
#pragma once

#include "reference/layer/sharding.h"

namespace moecheck {

inline constexpr int64_t kMostCollectiveRanks = 256;

// How the tokens lie on the ranks.
enum class Spread : uint8_t { Even, Ramp, Gap, Last };
inline constexpr EnumNames<Spread, 4> kSpreadNames{"spread", {"even", "ramp", "gap", "last"}};
inline constexpr EnumNames<Placement, 2> kPlacementNames{"placement", {"linear", "round_robin"}};

Params collective_params(int64_t ranks, Spread spread, Placement placement);

// Refuses a layer that cannot be spread over that many ranks.
void check_collective(const LayerSpec& spec, bool static_scales, int64_t ranks);
// The same for a problem that has those parameters.
void check_collective(const Problem& problem);

}  // namespace moecheck
