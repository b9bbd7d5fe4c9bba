// Includes HIP for AMD. Debian 12's HIP 5.2 needs two things that a recent clang no longer has.
#pragma once

#include <hip/hip_version.h>

#if defined(__HIP__) && HIP_VERSION_MAJOR < 6
// Nested, as clang 21 warns wherever this macro is tested.
#ifndef __AMDGCN_WAVEFRONT_SIZE
#define __AMDGCN_WAVEFRONT_SIZE 64  // NOLINT(bugprone-reserved-identifier)
#endif
#endif

#include <hip/hip_runtime.h>

#if defined(__HIP__) && HIP_VERSION_MAJOR == 5 && HIP_VERSION_MINOR < 5
// Only __syncthreads() calls it here. Later headers have neither the call nor its types.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" __device__ inline void __atomic_work_item_fence(__cl_mem_fence_flags /*flags*/,
                                                           __memory_order /*order*/,
                                                           __memory_scope /*scope*/) {
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
}
#endif
