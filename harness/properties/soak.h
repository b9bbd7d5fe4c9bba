// Many equal calls of a layer, to find a fault that comes and goes.
#pragma once

#include "harness/backend/backend.h"

namespace moecheck {

// 64 calls, and fewer if they would take more than a few seconds. A large case on an accelerator gets many
// more.
Repeats soak(Backend& backend, const Case& test, const std::string& tactic, const Tensor& expected_out);
// For calls of which the farthest is wrong: how many are.
Recurrence count_wrong(const Drift& drift);

}  // namespace moecheck
