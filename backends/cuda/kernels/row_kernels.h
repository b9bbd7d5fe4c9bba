// The kernels around the GEMMs, which work row by row.
#pragma once

#include "kernels/types.h"

namespace cuda_backend {

// docs/cuda.md names the variant that each one is.
enum class Quantizer : uint8_t {
  None,
  Fp8Group,
  Fp8Token,
  Fp8Tensor,
  Fp8Static,
  Int8Token,
  Mxfp8,
  Mxfp4,
  Nvfp4
};

inline constexpr int kFp8Group = 128;

// How many neighbours share a scale; 0 for a whole row or more.
__host__ __device__ constexpr int group_size(Quantizer quantizer) {
  if (quantizer == Quantizer::Fp8Group) return kFp8Group;
  if (quantizer == Quantizer::Nvfp4) return 16;
  return quantizer >= Quantizer::Mxfp8 ? 32 : 0;
}

// Hopper multiplies these as D(code * block scale). Their scales are bytes.
__host__ __device__ constexpr bool is_widened(Quantizer quantizer) { return quantizer >= Quantizer::Mxfp8; }
__host__ __device__ constexpr bool is_four_bit(Quantizer quantizer) { return quantizer >= Quantizer::Mxfp4; }

// Every result is optional, and its rows are filled with zeros up to `columns`.
struct Quantize {
  Rows source;
  Quantizer quantizer = Quantizer::None;
  const float* given = nullptr;  // the static scale, or the largest magnitude of the tensor or of each row
  uint8_t* codes = nullptr;
  void* scales = nullptr;      // for each group or row, or just one
  uint16_t* values = nullptr;  // D(code * block scale); with no quantizer, a copy
  int columns = 0;             // a multiple of 8 and of the group
};
void launch(const Quantize& args, const Stream& stream);

// The `values` of Quantize, from the codes and scales of a widened quantizer.
struct Dequantize {
  Quantizer quantizer = Quantizer::Mxfp8;
  const uint8_t* codes = nullptr;
  const uint8_t* scales = nullptr;
  int64_t codes_pitch = 0;
  int64_t scales_pitch = 0;
  int64_t rows = 0;
  int used_columns = 0;
  uint16_t* values = nullptr;
  int columns = 0;
  Dtype dtype = Dtype::Bf16;
};
void launch(const Dequantize& args, const Stream& stream);

// Each row's largest magnitude, or 0 if it is a route without an expert.
struct FindRowMaxima {
  Rows source;
  Routes routes;
  float* maxima = nullptr;
};
void launch(const FindRowMaxima& args, const Stream& stream);

// Leaves the largest of all in values[0].
struct KeepLargest {
  float* values = nullptr;
  int64_t count = 0;
};
void launch(const KeepLargest& args, const Stream& stream);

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

// The fp32 sum of each token's routes in slot order, and then of the shared expert's row.
struct Combine {
  Rows routed;                       // aligned, with a pitch that is a multiple of 8
  const uint16_t* shared = nullptr;  // with that pitch
  Routes routes;
  uint16_t* out = nullptr;
};
void launch(const Combine& args, const Stream& stream);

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
