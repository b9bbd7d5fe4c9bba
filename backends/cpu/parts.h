// The parts of a layer as ops of their own.
#pragma once

#include "operand.h"

namespace cpu_backend {

// Weights are dequantized so many rows at a time, and then used while they are in the cache.
constexpr int64_t kPanelRows = 64;

// a * transpose(b), on all threads.
Rows project(const Rows& a, const Operand& b);

void run_quantize(const Call& call);
void run_gemm(const Call& call);
void run_activation(const Call& call);

}  // namespace cpu_backend
