// Launching kernels, and ordering those that overlap.
#pragma once

#include <algorithm>

#include "errors.h"
#include "kernels/types.h"

namespace cuda_backend {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr int kRowThreads = 256;  // of the kernels that only walk over rows

// Returns when the previous kernel has ended and its writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The start of a kernel that has nothing to do before it waits.
__device__ __forceinline__ void follow_previous_kernel() {
  let_next_kernel_start();
  wait_for_previous_kernel();
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A counter by which blocks hand results to each other.
__device__ __forceinline__ void add_and_release(int32_t* counter, int32_t amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ __forceinline__ int32_t load_and_acquire(const int32_t* counter) {
  int32_t count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Nothing derived from it is computed early, to hold a register all through a loop that has none to spare.
__device__ __forceinline__ uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

struct Grid {
  int64_t blocks;
  int threads = kRowThreads;
  size_t shared_bytes = 0;
  // A multiprocessor changes its split of L1 and shared memory only when idle, so a kernel that a GEMM should
  // overlap has to ask for the GEMM's split.
  bool beside_gemm = false;
  int cluster_blocks = 1;
  int block_rows = 1;  // each has `blocks`
};

// For a kernel whose threads stride over `count` things.
inline Grid strided_grid(int64_t count, const Stream& stream) {
  return {std::min<int64_t>(ceil_div<int64_t>(count, kRowThreads), int64_t{6} * stream.multiprocessors)};
}

template <class... Args>
void launch_kernel(void (*kernel)(Args...), const Grid& grid, const Stream& stream, const Args&... args) {
  if (grid.blocks == 0) return;
  if (grid.shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  }
  if (grid.beside_gemm) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{dim3(grid.blocks, grid.block_rows), dim3(grid.threads), grid.shared_bytes,
                            stream.handle, attributes};
  if (stream.overlap) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace cuda_backend
