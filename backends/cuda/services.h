#pragma once

#include <moecheck/backend.h>

namespace cuda_backend {

// The ABI's device services. Their instance is a Gpu.
extern const moecheck_device kServices;

}  // namespace cuda_backend
