// The kernels that turn rows of activations into codes and scales, and back.
#pragma once

#include "kernels/types.h"

namespace cuda_backend {

// variant_name() gives the variant that each one is.
enum class Quantizer : uint8_t {
  None,
  Fp8Group,
  Fp8PowerOfTwo,
  Fp8Dispatch,
  Fp8Token,
  Fp8Tensor,
  Fp8Static,
  Int8Token,
  Mxfp8,
  Mxfp4,
  Nvfp4,
  Nvfp4Token
};

inline constexpr int kFp8Group = 128;

struct ActivationFormat {
  static constexpr int kMaxGroup = 256;  // what a warp holds

  Quantizer quantizer = Quantizer::None;
  int group = 0;  // so many neighbours share a block scale: a power of two, or 0 if there is none

  __host__ __device__ constexpr bool is_four_bit() const { return quantizer >= Quantizer::Mxfp4; }
  __host__ __device__ constexpr bool is_nvfp4() const { return quantizer >= Quantizer::Nvfp4; }
  __host__ __device__ constexpr bool is_per_tensor() const {
    return quantizer == Quantizer::Fp8Tensor || quantizer == Quantizer::Fp8Static;
  }
  __host__ __device__ constexpr bool is_per_row() const {
    return quantizer == Quantizer::Fp8Token || quantizer == Quantizer::Int8Token ||
           quantizer == Quantizer::Nvfp4Token;
  }
  // Whether a row's sums are multiplied by a scale, be it its own or the tensor's.
  constexpr bool has_row_scales() const { return is_per_row() || is_per_tensor() || is_nvfp4(); }

  __host__ __device__ constexpr ScaleCode block_scale_code() const {
    if (quantizer < Quantizer::Mxfp8) return group != 0 ? ScaleCode::F32 : ScaleCode::None;
    return is_nvfp4() ? ScaleCode::E4m3 : ScaleCode::E8m0;
  }
  __host__ __device__ constexpr int code_bytes(int columns) const {
    return is_four_bit() ? ceil_div(columns, 2) : columns;
  }
  __host__ __device__ constexpr int groups(int columns) const {
    return group != 0 ? ceil_div(columns, group) : 0;
  }
};

// Any of the three arrays may be absent.
struct QuantizedRows {
  ActivationFormat format;
  int columns = 0;
  uint8_t* codes = nullptr;
  int64_t codes_pitch = 0;  // in bytes
  void* block_scales = nullptr;
  ScaleLayout scale_layout;
  float* row_scales = nullptr;  // of each row, or just the tensor's
};

// What is quantized: rows, or what an activation makes of them. Those of routes without an expert are passed
// over.
struct QuantizerInput {
  Rows rows;
  Routes routes;
  Activation activation;  // none without a table

  __host__ __device__ constexpr int columns() const {
    return activation.gate_table != nullptr && activation.gated ? rows.columns / 2 : rows.columns;
  }
};

// The results' rows are filled with zeros up to result.columns.
struct Quantize {
  QuantizerInput input;
  const float* given = nullptr;  // the static scale, or the largest magnitude of the tensor or of each row
  QuantizedRows result;
  // Optional: D(code * block scale), or with no quantizer a copy, in whole vectors.
  uint16_t* values = nullptr;
  bool input_ready = false;  // no kernel of this call writes it
};
void launch(const Quantize& args, const Stream& stream);

// Brings the quantized rows of the routes that have an expert into the form that a GEMM reads. Every result
// is optional, and has rows of `columns`, filled with zeros.
struct LoadQuantized {
  QuantizedRows source;
  Routes routes;
  uint8_t* codes = nullptr;       // of 8 bits
  float* block_scales = nullptr;  // [row][group], for groups of kFp8Group
  uint16_t* values = nullptr;     // D(code * block scale)
  int columns = 0;                // a multiple of 8
  Dtype dtype = Dtype::Bf16;
};
void launch(const LoadQuantized& args, const Stream& stream);

// Each row's largest magnitude, or 0 if it is a route without an expert.
struct FindRowMaxima {
  QuantizerInput input;
  float* maxima = nullptr;
};
void launch(const FindRowMaxima& args, const Stream& stream);

// Leaves the largest of all, or 0, in values[0].
struct KeepLargest {
  float* values = nullptr;
  int64_t count = 0;
};
void launch(const KeepLargest& args, const Stream& stream);

}  // namespace cuda_backend
