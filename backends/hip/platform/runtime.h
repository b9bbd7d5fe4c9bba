// HIP's runtime, on either of its platforms, and its errors as exceptions.
#pragma once

#include "../../plumbing/errors.h"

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

using plumbing::check;
using plumbing::require;
using plumbing::Unsupported;

}  // namespace hip_backend
