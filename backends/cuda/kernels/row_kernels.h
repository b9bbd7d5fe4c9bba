// The kernels around the GEMMs, which work row by row.
#pragma once

#include "kernels/types.h"

namespace cuda_backend {

// One row of D(x * weight) for each route. The fused shared expert gets x itself.
struct WeighInputs {
  Rows x;
  Routes routes;
  uint16_t* values = nullptr;
  int columns = 0;  // a multiple of 8
};
void launch(const WeighInputs& args, const Stream& stream);

struct Activate {
  Rows z;
  Activation activation;
  uint16_t* out = nullptr;
};
void launch(const Activate& args, const Stream& stream);

// D(D(row / sqrt(mean of its squares + eps)) * gains)
struct Normalize {
  Rows rows;
  const uint16_t* gains = nullptr;
  float eps = 0;
  uint16_t* out = nullptr;
};
void launch(const Normalize& args, const Stream& stream);

// Copies the rows of the routes' first top_k slots. Routes without an expert, and columns that the source
// lacks, become zeros.
struct CopyRows {
  const void* from = nullptr;
  void* to = nullptr;
  int64_t from_pitch = 0;  // in elements, as are the next three
  int64_t to_pitch = 0;
  int from_columns = 0;
  int to_columns = 0;
  int element_bytes = 0;
  Routes routes;
  bool to_f32 = false;  // from `dtype`
  Dtype dtype = Dtype::Bf16;
};
void launch(const CopyRows& args, const Stream& stream);

}  // namespace cuda_backend
