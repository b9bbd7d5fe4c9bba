#pragma once

#include <cstdint>

namespace cpu_backend {

// out[m, n] = a[m, k] * transpose(b[n, k]), all contiguous and row-major, on the calling thread.
struct Product {
  const float* a;
  const float* b;
  float* out;
  int64_t m;
  int64_t n;
  int64_t k;
};

// Multiplies with the widest vector instructions that this processor has.
void multiply(const Product& product);

void product_baseline(const Product& product);
void product_avx2(const Product& product);

}  // namespace cpu_backend
