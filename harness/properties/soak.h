// Many equal calls of a layer, to find a fault that comes and goes.
#pragma once

#include "harness/backend/backend.h"

namespace moecheck {

// Up to 64 calls, and fewer if they would take more than a few seconds.
Repeats soak(Backend& backend, const Case& test, const std::string& tactic, const Tensor& expected_out);

}  // namespace moecheck
