// The ranks of a layer sum to the whole.
#pragma once

#include "harness/properties/checker.h"

namespace moecheck {

// For one expert-parallel rank. The other ranks get copies of its experts.
void probe_expert_ranks(PropertyChecker& checker);
// Cuts the case's intermediate channels in two.
void probe_tensor_ranks(PropertyChecker& checker);

}  // namespace moecheck
