// SiLU of a bf16 value from the special function unit, which is faster than a table in the GEMM's epilogue.
#pragma once

#include <cmath>

#include "kernels/types.h"

namespace cuda_backend {

// With Hopper's ex2 and rcp, it rounds to the bf16 that the table has, for every input; a test shows that.
// Both sides of the quotient are scaled down, so that the exponential overflows only where the result is 0.
template <class Unit>
__device__ float bf16_silu(float g) {
  constexpr float kLog2e = 1.44269504F;
  constexpr float kScale = 0x1p-16F;
  return g * kScale * Unit::rcp(Unit::ex2(fmaf(g, -kLog2e, -16)) + kScale);
}

}  // namespace cuda_backend
