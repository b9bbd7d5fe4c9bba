// The ranks of a layer sum to the whole.
#pragma once

#include "harness/properties/prober.h"

namespace moecheck {

// For one expert-parallel rank. The other ranks get copies of its experts.
void probe_expert_ranks(Prober& prober);
// Cuts the case's intermediate channels in two.
void probe_tensor_ranks(Prober& prober);

}  // namespace moecheck
