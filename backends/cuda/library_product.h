// cuBLASLt is loaded only if the machine has it, and only to measure the matrix units' peak.
#pragma once

#include <functional>

#include "kernels/types.h"

namespace cuda_backend {

// A function that queues c = a * b^T for square matrices of `size` on the default stream. c has up to 4 bytes
// for each element. Empty if cuBLASLt is not installed, or has no such product on this device.
std::function<void()> library_product(MmaInput type, int size, const void* a, const void* b, void* c);
// cuBLASLt's, as 120804 for 12.8.4; 0 if it is not installed.
size_t library_version();

}  // namespace cuda_backend
