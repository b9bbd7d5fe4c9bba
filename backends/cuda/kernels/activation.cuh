// h = D(D(f(g)) * second factor).
#pragma once

#include "kernels/numbers.cuh"

namespace cuda_backend {

// As g has 16 bits, a table gives the correctly rounded f for every input.
__device__ __forceinline__ Floats gate_function(const Activation& activation, Dtype dtype,
                                                const Packed& gate) {
  Floats f;
#pragma unroll
  for (int i = 0; i < kVector; ++i) f[i] = widen(dtype, __ldg(activation.gate_table + gate[i]));
  return f;
}

__device__ __forceinline__ Packed times_up_factor(const Activation& activation, Dtype dtype, Floats h,
                                                  const Packed& up) {
  if (!activation.gated) return pack(dtype, h);
  Floats factor = unpack(dtype, up);
  if (activation.up_table != nullptr) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) factor[i] = __ldg(activation.up_table + up[i]);
  } else if (activation.adjusts_up) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (fabsf(factor[i]) > activation.limit) factor[i] = copysignf(activation.limit, factor[i]);
      factor[i] += activation.beta;
    }
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) h[i] *= factor[i];
  return pack(dtype, h);
}

}  // namespace cuda_backend
