#pragma once

#include "kernels/numbers.cuh"

namespace cuda_backend {

// h = D(D(f(g)) * second factor). As g has 16 bits, a table gives the correctly rounded f for every input.
template <int kVectors>
__device__ __forceinline__ void activate(const Activation& activation, Dtype dtype,
                                         const Packed (&gates)[kVectors], const Packed (&ups)[kVectors],
                                         Packed (&h)[kVectors]) {
  const auto for_each = [](auto visit) {
#pragma unroll
    for (int i = 0; i < kVectors * kVector; ++i) visit(i / kVector, i % kVector);
  };
  Floats f[kVectors];
  Floats factors[kVectors];
  for_each([&](int v, int i) { f[v][i] = widen(dtype, __ldg(activation.gate_table + gates[v][i])); });
  for_each([&](int v, int i) { factors[v][i] = unpack(dtype, ups[v])[i]; });
  if (activation.up_table != nullptr) {
    for_each([&](int v, int i) { factors[v][i] = __ldg(activation.up_table + ups[v][i]); });
  } else if (activation.adjusts_up) {
    for_each([&](int v, int i) {
      const float u = factors[v][i];
      factors[v][i] = (fabsf(u) > activation.limit ? copysignf(activation.limit, u) : u) + activation.beta;
    });
  }
  if (activation.gated) for_each([&](int v, int i) { f[v][i] *= factors[v][i]; });
#pragma unroll
  for (int v = 0; v < kVectors; ++v) h[v] = pack(dtype, f[v]);
}

}  // namespace cuda_backend
