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

__device__ __forceinline__ void copy_async_16(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

__device__ __forceinline__ void copy_async_4(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Barriers for parts 0 and 1 of a block, beside that of __syncthreads. A barrier's number must be a constant,
// or the block reserves all sixteen.
__device__ __forceinline__ void synchronize_part(int part, int threads) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %0, 0; @p bar.sync 1, %1; @!p bar.sync 2, %1; }" ::"r"(part),
               "r"(threads)
               : "memory");
}

// Stores four 8x8 accumulator fragments transposed. Lane 8i + r gives the address of fragment i's column r.
__device__ __forceinline__ void store_transposed(uint32_t address, const uint32_t (&fragments)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
               : "memory");
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t to = __shfl_sync(0xffffffffU, address, 8 * i + lane / 4) + lane % 4 * 4;
    uint32_t transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(fragments[i]));
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(transposed) : "memory");
  }
#endif
}

}  // namespace cuda_backend
