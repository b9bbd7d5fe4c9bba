#pragma once

#include "kernels/numbers.cuh"

namespace cuda_backend {

// Volatile, so that it is issued where it stands, long before its value is used.
__device__ __forceinline__ uint32_t look_up(const uint16_t* table, uint32_t index) {
  uint32_t entry;
  asm volatile("{ .reg .u64 address; mad.wide.u32 address, %1, 2, %2; ld.global.nc.u16 %0, [address]; }"
               : "=r"(entry)
               : "r"(index), "l"(table));
  return entry;
}

__device__ __forceinline__ float second_factor(const Activation& activation, Dtype dtype, uint16_t up) {
  if (!activation.gated) return 1;
  if (activation.up_table != nullptr) return __ldg(activation.up_table + up);
  const float u = widen(dtype, up);
  return (fabsf(u) > activation.limit ? copysignf(activation.limit, u) : u) + activation.beta;
}

// h = D(D(f(g)) * second factor * weight), where the weight is optional. As g has 16 bits, a table gives the
// correctly rounded f for every input. meanwhile() runs while the table is read.
template <int kVectors, class Meanwhile>
__device__ __forceinline__ void activate(const Activation& activation, Dtype dtype,
                                         const Packed (&gates)[kVectors], const Packed (&ups)[kVectors],
                                         const float* weight, Packed (&h)[kVectors], Meanwhile meanwhile) {
  const auto for_each_pair = [](auto visit) {
#pragma unroll
    for (int i = 0; i < kVectors * kVector / 2; ++i) visit(i / (kVector / 2), i % (kVector / 2));
  };
  uint32_t f[kVectors][kVector];
  for_each_pair([&](int v, int i) {
    f[v][2 * i] = look_up(activation.gate_table, gates[v].pairs[i] & 0xffff);
    f[v][2 * i + 1] = look_up(activation.gate_table, gates[v].pairs[i] >> 16);
  });
  meanwhile();
  for_each_pair([&](int v, int i) { h[v].pairs[i] = __byte_perm(f[v][2 * i], f[v][2 * i + 1], 0x5410); });
  if (!activation.gated && weight == nullptr) return;
  if (activation.up_table == nullptr && !activation.adjusts_up && weight == nullptr) {
    for_each_pair(
        [&](int v, int i) { h[v].pairs[i] = multiply_pairs(dtype, h[v].pairs[i], ups[v].pairs[i]); });
    return;
  }
  const float factor = weight != nullptr ? *weight : 1;
  for_each_pair([&](int v, int i) {
    const auto product = [&](int k) {
      return widen(dtype, h[v][k]) * second_factor(activation, dtype, ups[v][k]) * factor;
    };
    h[v].pairs[i] = pack_pair(dtype, product(2 * i), product(2 * i + 1));
  });
}

// The vector of h at `column` of a row of z. It is zero past the row's end.
__device__ __forceinline__ Packed activate_vector(const Activation& activation, const Rows& z, int64_t row,
                                                  int column) {
  const int columns = activation.gated ? z.columns / 2 : z.columns;
  const Packed gate[] = {load_packed(z, row, column)};
  const Packed up[] = {load_packed(z, row, columns + column)};
  Packed h[1];
  activate(activation, z.dtype, gate, up, nullptr, h, [] {});
  return first_values(h[0], columns - column);
}

}  // namespace cuda_backend
