// Shared-memory instructions that every supported device has.
#pragma once

#include <cstdint>

namespace cuda_backend {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Where 16-byte chunk `chunk` of row `row` lies within the row: the matrix unit's 128-byte swizzle.
__device__ __forceinline__ int swizzled(int row, int chunk) { return (chunk ^ (row & 7)) * 16; }

// base + index, which the compiler may not hoist: a gather has registers for indices, but not for addresses.
template <class Element>
__device__ __forceinline__ const void* element_address(const Element* base, uint32_t index) {
  const void* address;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "n"(sizeof(Element)), "l"(base));
  return address;
}

// The next step of a row follows soon, so the L2 cache fetches it at once.
__device__ __forceinline__ void copy_async_16(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

__device__ __forceinline__ void copy_async_16_or_zeros(uint32_t to, const void* from, bool zeros) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }" ::"r"(
          to),
      "l"(from), "r"(int{zeros})
      : "memory");
}

__device__ __forceinline__ void copy_async_4(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Of a block's one warpgroup of multipliers, beside the barrier of __syncthreads.
__device__ __forceinline__ void synchronize_multipliers() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

// Loads four 8x8 matrices of 16-bit elements. Lane 8i + r gives the address of matrix i's row r.
__device__ __forceinline__ void load_matrices(uint32_t address, uint32_t (&matrices)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

// Stores two or four. The rows in memory are the matrices' columns if kTransposed.
template <bool kTransposed, int kCount>
__device__ __forceinline__ void store_matrices(uint32_t address, const uint32_t (&matrices)[kCount]) {
  static_assert(kTransposed || kCount == 4);
#if __CUDA_ARCH__ >= 900
#define MOECHECK_STORE(form, registers)                                                                 \
  asm volatile("stmatrix.sync.aligned.m8n8." form ".shared.b16 [%0], {" registers "};" ::"r"(address),  \
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2 % kCount]), "r"(matrices[3 % kCount]) \
               : "memory")
  if constexpr (!kTransposed) MOECHECK_STORE("x4", "%1, %2, %3, %4");
  if constexpr (kTransposed && kCount == 4) MOECHECK_STORE("x4.trans", "%1, %2, %3, %4");
  if constexpr (kCount == 2) MOECHECK_STORE("x2.trans", "%1, %2");
#undef MOECHECK_STORE
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t to = __shfl_sync(0xffffffffU, address, 8 * i + lane / 4) + lane % 4 * 4;
    uint32_t pair = matrices[i];
    if (kTransposed) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(pair) : "memory");
  }
#endif
}

}  // namespace cuda_backend
