// The steps of quantizing that the GEMM's epilogue shares with the quantizer kernel.
#pragma once

#include "kernels/launch.cuh"
#include "kernels/numbers.cuh"
#include "kernels/row_kernels.h"

namespace cuda_backend {

// The largest magnitude, NaN aside, that kLanes neighbouring lanes hold. The whole warp must call it.
template <int kLanes>
__device__ __forceinline__ float largest_magnitude(const Floats& values) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) largest = fmaxf(largest, fabsf(values[i]));
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  return largest;
}

__device__ __forceinline__ Floats times(Floats values, float factor) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] *= factor;
  return values;
}

__device__ __forceinline__ uint2 encode_e4m3(const Floats& y) {
  return {encode_e4m3(y[0], y[1]) | encode_e4m3(y[2], y[3]) << 16,
          encode_e4m3(y[4], y[5]) | encode_e4m3(y[6], y[7]) << 16};
}

struct Fp8Vector {
  uint2 codes;
  float scale;
};

// The variant `aiter_group`: one division for each group, not for each value, and a NaN stays one.
__device__ __forceinline__ Fp8Vector quantize_fp8_group(const Floats& values) {
  const float scale = fmaxf(largest_magnitude<kFp8Group / kVector>(values), 1e-10F) * (1 / kE4m3Max);
  return {encode_e4m3(times(values, __frcp_rn(scale))), scale};
}

}  // namespace cuda_backend
