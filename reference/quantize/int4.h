// Round-to-nearest INT4 weights, and the two ways in which checkpoints pack them.
#pragma once

#include "reference/formats/matrix.h"
#include "reference/quantize/variant.h"

namespace moecheck {

// Every step is rounded to the scale's format, as in vLLM's quantize_weights.
Matrix quantize_int4(const Matrix& dense, const Quantization& quantization, const QuantizerFields& fields);

enum class Int4Packing : uint8_t {
  Gptq,  // I32 [cols / 8, rows]: a word holds 8 columns of one row
  Awq,   // I32 [cols, rows / 8]: a word holds 8 rows of one column, in the order 0, 2, 4, 6, 1, 3, 5, 7
};

// Packs canonical codes, U8 [rows, cols / 2], into a checkpoint's `qweight`.
Tensor pack_int4(const Tensor& codes, Int4Packing packing);

}  // namespace moecheck
