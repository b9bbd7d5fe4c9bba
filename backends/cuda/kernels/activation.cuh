#pragma once

#include "kernels/numbers.cuh"
#include "kernels/silu.h"

namespace cuda_backend {

__device__ __forceinline__ float second_factor(const Activation& activation, Dtype dtype, uint16_t up) {
  if (!activation.gated) return 1;
  if (activation.up_table != nullptr) return __ldg(activation.up_table + up);
  const float u = widen(dtype, up);
  return (fabsf(u) > activation.limit ? copysignf(activation.limit, u) : u) + activation.beta;
}

// h = D(D(f(g)) * second factor * weight), where the weight is optional. As g has 16 bits, a table gives the
// correctly rounded f for every input.
__device__ __forceinline__ Packed activate(const Activation& activation, Dtype dtype, const Packed& gates,
                                           const Packed& ups, const float* weight = nullptr) {
  Packed h;
#pragma unroll
  for (int i = 0; i < kVector / 2; ++i) {
    h.pairs[i] = __byte_perm(__ldg(activation.gate_table + gates[2 * i]),
                             __ldg(activation.gate_table + gates[2 * i + 1]), 0x5410);
  }
  if (!activation.gated && weight == nullptr) return h;
  if (activation.up_table == nullptr && !activation.adjusts_up && weight == nullptr) {
#pragma unroll
    for (int i = 0; i < kVector / 2; ++i) h.pairs[i] = multiply_pairs(dtype, h.pairs[i], ups.pairs[i]);
    return h;
  }
  const float factor = weight != nullptr ? *weight : 1;
  Floats products = unpack(dtype, h);
#pragma unroll
  for (int i = 0; i < kVector; ++i)
    products[i] = products[i] * second_factor(activation, dtype, ups[i]) * factor;
  return pack(dtype, products);
}

struct SpecialFunctionUnit {
  __device__ __forceinline__ static float ex2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  __device__ __forceinline__ static float rcp(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

// The same bits on Hopper, if Activation::is_bf16_silu and there is no weight.
__device__ __forceinline__ Packed activate_bf16_silu(const Packed& gates, const Packed& ups) {
  Floats f = unpack(Dtype::Bf16, gates);
#pragma unroll
  for (float& value : f.values) value = bf16_silu<SpecialFunctionUnit>(value);
  Packed h = pack(Dtype::Bf16, f);
#pragma unroll
  for (int i = 0; i < kVector / 2; ++i) h.pairs[i] = multiply_pairs(Dtype::Bf16, h.pairs[i], ups.pairs[i]);
  return h;
}

// The vector of h at `column` of a row of z. It is zero past the row's end.
__device__ __forceinline__ Packed activate_vector(const Activation& activation, const Rows& z, int64_t row,
                                                  int column) {
  const int columns = activation.gated ? z.columns / 2 : z.columns;
  const Packed h =
      activate(activation, z.dtype, load_packed(z, row, column), load_packed(z, row, columns + column));
  return first_values(h, columns - column);
}

}  // namespace cuda_backend
