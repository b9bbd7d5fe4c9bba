#pragma once

// The experts on rows that are grouped by expert, and the steps around them.

#include "call.h"

namespace cpu_backend {

void run_experts(const Call& call);
void run_align(const Call& call);
void run_activation_quantize(const Call& call);
void run_combine(const Call& call);

}  // namespace cpu_backend
