// The steps of quantizing that the GEMM's epilogue shares with the quantizer kernel.
#pragma once

#include "kernels/launch.cuh"
#include "kernels/numbers.cuh"
#include "kernels/quantize.h"

namespace cuda_backend {

// Of kLanes neighbouring lanes. The whole warp must call it.
template <int kLanes>
__device__ __forceinline__ float largest_in_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// NaN does not count.
template <int kLanes>
__device__ __forceinline__ float largest_magnitude(const Floats& values) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest_in_lanes<kLanes>(largest);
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

// Of the variant `aiter_group`. Values are multiplied by its reciprocal, and a NaN stays one.
__device__ __forceinline__ float fp8_group_scale(float largest) {
  return fmaxf(largest, 1e-10F) * (1 / kE4m3Max);
}

// The steps of __frcp_rn() without its branch, which serves values that such a scale cannot have.
__device__ __forceinline__ float fp8_group_factor(float scale) {
  float near;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(near) : "f"(scale));
  return isinf(scale) ? 0 : fmaf(near, -fmaf(scale, near, -1), near);
}

}  // namespace cuda_backend
