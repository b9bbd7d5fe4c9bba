#pragma once

#include "gpu.h"

namespace cuda_backend {

// Replies with the fields of docs/profiles.md that the kernels follow for this call and tactic.
void put_profile(const Gpu& gpu, const Call& call, const moecheck_reply* reply);

// False when a token's result depends on the others, as under a dynamic per-tensor scale.
bool is_batch_invariant(const Call& call);

}  // namespace cuda_backend
