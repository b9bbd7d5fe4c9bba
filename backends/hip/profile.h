#pragma once

#include "call.h"
#include "kernels/lane_maps.h"

namespace hip_backend {

// The arithmetic of this call, as docs/profiles.md states it.
void put_profile(const Call& call, Target target, const moecheck_reply* reply);

}  // namespace hip_backend
