// What a framework's loader does to a layer's weights before any kernel sees them.
#pragma once

#include "reference/layer/profile.h"
#include "reference/ops/problem.h"

namespace moecheck {

// Whether `w_quant` may be kFp8Table.
bool takes_fp8_table(const Scheme& scheme);

// Whether the profile has a loader change this problem's weights.
bool requantizes_weights(const Problem& problem, const Profile& profile);

// The layer with the weights that the kernel gets. Its experts are made as they are read.
Problem as_loaded(Problem problem, const Profile& profile);
// The profile that goes with as_loaded().
Profile after_loading(Profile profile);

}  // namespace moecheck
