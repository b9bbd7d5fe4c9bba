// One kernel for all the copies, fills and comparisons around a call.
#pragma once

#include <moecheck/backend.h>

#include "kernels/types.h"

namespace cuda_backend {

struct MoveBytes {
  static constexpr int kMostSpans = 32;

  moecheck_span spans[kMostSpans] = {};
  int count = 0;
  int32_t* differs = nullptr;  // set to 1 if an expected byte is not found
};
void launch(const MoveBytes& args, const Stream& stream);

}  // namespace cuda_backend
