// The kernels that work on rows of activations: quantizers, and the activation alone.
#pragma once

#include "kernels/types.h"

namespace hip_backend {

// One for each variant in docs/hip.md.
enum class Quantizer : uint8_t { None, Fp8Static, Fp8Tensor, Fp8Row, Fp8Group, Int8Row, Micro };

// Columns under one scale, or 0 for all.
ANYWHERE constexpr int group_size(Quantizer quantizer) {
  return quantizer == Quantizer::Fp8Group ? 128 : quantizer == Quantizer::Micro ? 32 : 0;
}

ANYWHERE constexpr bool is_per_tensor(Quantizer quantizer) {
  return quantizer == Quantizer::Fp8Static || quantizer == Quantizer::Fp8Tensor;
}

// One row for each route.
struct RowSource {
  Rows rows;
  Routes routes;
  // `rows` has one for each token, which the router weight multiplies. Routes of other ranks then count too.
  bool weighs = false;
};

// Raises the largest magnitudes, as bits: one for each row, or one for all.
struct FindMaxima {
  static constexpr int kThreads = 64;
  RowSource source;
  bool per_tensor;
  uint32_t* maxima;
};

// Codes and scales, as the op quantize gives them.
struct PlainCodes {
  uint8_t* codes = nullptr;
  void* scales = nullptr;
  int64_t pitch = 0;
  int64_t scales_pitch = 0;
};

struct Quantize {
  static constexpr int kThreads = 64;
  RowSource source;
  Quantizer quantizer;
  Element element;
  const float* given;  // the static scale, or the maxima
  TokenMatrix tokens;  // its data may be null
  PlainCodes shown;    // and so may these
};

// From activations that are quantized already.
struct ImportCodes {
  PlainCodes source;
  int64_t rows;
  int columns;
  Quantizer quantizer;
  Element element;
  TokenMatrix tokens;
};

struct Activate {
  Rows z;
  Activation activation;
  uint16_t* out;
};

void launch(const FindMaxima& kernel, hipStream_t stream);
void launch(const Quantize& kernel, hipStream_t stream);
void launch(const ImportCodes& kernel, hipStream_t stream);
void launch(const Activate& kernel, hipStream_t stream);

}  // namespace hip_backend
