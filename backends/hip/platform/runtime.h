// HIP's runtime, on either of its platforms, and its errors as exceptions.
#pragma once

#ifdef __HIP_PLATFORM_NVIDIA__
#include "platform/nvidia_adapter.h"
#else
#include "platform/amd_adapter.h"
#endif

#include <stdexcept>
#include <string>

namespace hip_backend {

// Elsewhere the matrix instructions are lane-wise code.
#ifdef __HIP_PLATFORM_AMD__
inline constexpr bool kHasMatrixCores = true;
#else
inline constexpr bool kHasMatrixCores = false;
#endif

// Of a grid. AMD's limit is 2^32 threads; the emulator's is low, so that small cases take several grids.
#ifdef HIP_EMULATOR
inline constexpr int64_t kMostBlocks = 100;
#else
inline constexpr int64_t kMostBlocks = int64_t{1} << 22;
#endif

struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool condition, const std::string& reason) {
  if (!condition) throw Unsupported(reason);
}

inline void check(hipError_t error) {
  if (error == hipSuccess) return;
  // Otherwise the next launch would report this error as its own.
  static_cast<void>(hipGetLastError());
  throw std::runtime_error(std::string("HIP: ") + hipGetErrorString(error));
}

}  // namespace hip_backend
