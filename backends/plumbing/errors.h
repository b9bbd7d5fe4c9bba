// Refusals, and the GPU runtime's errors, as exceptions.
//
// CUDA and HIP name their functions alike but for a prefix. Each backend has a gpu_runtime.h, which includes
// its runtime and defines GPU(name), to add that prefix, and GPU_RUNTIME, the runtime's name in messages.
#pragma once

#include <stdexcept>
#include <string>

#include "gpu_runtime.h"

namespace plumbing {

// A case that the backend does not take, or a machine that it cannot run on.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const std::string& reason) {
  if (!holds) throw Unsupported(reason);
}

inline void check(GPU(Error_t) error) {
  if (error == GPU(Success)) return;
  static_cast<void>(GPU(GetLastError)());  // or a later call would report it again
  throw std::runtime_error(std::string(GPU_RUNTIME ": ") + GPU(GetErrorString)(error));
}

}  // namespace plumbing
