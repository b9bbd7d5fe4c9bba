// The matrix instruction of one warp, which every supported device has: 16 rows by 8 rows by 32 bytes.
#pragma once

#include <type_traits>

#include "kernels/types.h"

namespace cuda_backend {

template <MmaInput kInput>
using MmaSum = std::conditional_t<kInput == MmaInput::Int8, int32_t, float>;

#define MOECHECK_MMA(shape, sum)                                                                   \
  asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d += a * b
template <MmaInput kInput>
__device__ __forceinline__ void mma(MmaSum<kInput>* d, const uint32_t (&a)[4], const uint32_t* b) {
  static_assert(kInput != MmaInput::E4m3);
  if constexpr (kInput == MmaInput::Int8) MOECHECK_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  if constexpr (kInput == MmaInput::Fp16) MOECHECK_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  if constexpr (kInput == MmaInput::Bf16) MOECHECK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

}  // namespace cuda_backend
