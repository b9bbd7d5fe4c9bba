#pragma once

#include "call.h"

namespace cpu_backend {

void run_layer(const Call& call);

// The stages that run_layer() can write for this call, with commas between them.
std::string layer_stages(const Call& call);

}  // namespace cpu_backend
