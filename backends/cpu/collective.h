#pragma once

#include "call.h"
#include "world.h"

namespace cpu_backend {

// This rank's tokens through all ranks' experts: dispatch, the experts here, combine.
void run_collective_layer(const Call& call, const World& world);

}  // namespace cpu_backend
