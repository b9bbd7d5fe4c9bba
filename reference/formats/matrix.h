#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "reference/core/tensor.h"
#include "reference/formats/scheme.h"

namespace moecheck {

// One operand of a GEMM, as stored. The value at (r, c) is the exact product
//   (code[r, c] - zero[r, c / block_cols]) * block_scale[r / block_rows, c / block_cols] * row_scale[r],
// without the factors that are absent.
struct Matrix {
  const Format* format = &kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  Tensor codes;  // [rows, cols], or [rows, ceil(cols / 2)] when packed

  // Scales that vary along a row, so that a GEMM must apply them inside its sum.
  const Format* scale_format = nullptr;
  int64_t block_rows = 1;
  int64_t block_cols = 0;
  Tensor block_scale;  // [ceil(rows / block_rows), ceil(cols / block_cols)]
  Tensor zero;         // U8, shaped as block_scale; always present for uint4 codes

  // Per-row, per-tensor and global scales, spread out to one for each row.
  std::vector<float> row_scale;
};

// An unscaled matrix over a 2-D tensor of F32, BF16 or F16.
Matrix dense_matrix(const Tensor& values);

// The matrix stored as the tensors NAME, NAME_scale, NAME_scale2 and NAME_zero (docs/ops.md), which has
// `cols` columns. Refuses tensors that do not fit `quantization`. Two per-tensor scales cover half of the
// rows each.
Matrix read_matrix(const TensorMap& tensors, std::string_view name, const Quantization& quantization,
                   int64_t cols);

// The types of a [rows, cols] weight's tensors, with one per-tensor scale and with zero points.
TensorTypes weight_types(std::string_view name, const Quantization& quantization, int64_t rows, int64_t cols);
// The reverse of read_matrix, to tensors of weight_types(). With `halves`, per-tensor scales are [2].
TensorMap write_weight(const Matrix& matrix, std::string_view name, const Quantization& quantization,
                       bool halves = false);
// The types of quantized activations, whose NAME_scale is always 2-D and whose NAME_scale2 is 1-D.
TensorTypes activation_types(std::string_view name, const Quantization& quantization, int64_t rows,
                             int64_t cols);
TensorMap write_activation(const Matrix& matrix, std::string_view name, const Quantization& quantization);

// These rows, in this order. Blocks must be one row high.
Matrix gather_rows(const Matrix& matrix, std::span<const int64_t> rows);
// Rows [begin, end), sharing storage. `begin` must be at the start of a block.
Matrix slice_rows(const Matrix& matrix, int64_t begin, int64_t end);

// The values of one row, in fp32 as (code - zero) * (block_scale * row_scale).
void dequantize_row(const Matrix& matrix, int64_t row, std::span<float> values);
// Returns all the matrix's values, as F32 [rows, cols].
Tensor dequantize(const Matrix& matrix);

// Calls body(begin, end) in parallel on ranges of rows that are worth a thread and start at a `multiple`.
void for_each_row_range(int64_t rows, int64_t cols, int64_t multiple,
                        const std::function<void(int64_t, int64_t)>& body);

}  // namespace moecheck
