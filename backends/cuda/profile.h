#pragma once

#include "gpu.h"

namespace cuda_backend {

// Replies with the fields of docs/profiles.md that the kernels follow for this call and tactic.
void put_profile(const Gpu& gpu, const Call& call, const moecheck_reply* reply);

}  // namespace cuda_backend
