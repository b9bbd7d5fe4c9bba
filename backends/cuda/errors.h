#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace cuda_backend {

// A case that this backend does not take, or a machine that it cannot run on.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const std::string& reason) {
  if (!holds) throw Unsupported(reason);
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or a later call would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

}  // namespace cuda_backend
