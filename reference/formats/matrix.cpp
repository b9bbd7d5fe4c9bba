#include "reference/formats/matrix.h"

#include <algorithm>
#include <stdexcept>

#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/formats/codec.h"
#include "reference/formats/convert.h"
#include "reference/formats/vectorized.h"

namespace moecheck {
namespace {

constexpr uint8_t kDefaultZeroPoint = 8;

std::string suffixed(std::string_view name, std::string_view suffix) {
  return std::string(name).append(suffix);
}

TensorType code_type(const Format& format, int64_t rows, int64_t cols) {
  return {format.storage, {rows, format.packed() ? ceil_div(cols, 2) : cols}};
}

Shape block_grid(const Quantization& quantization, int64_t rows, int64_t cols) {
  return {ceil_div(rows, quantization.block_rows), ceil_div(cols, quantization.block_cols)};
}

const Tensor& require_typed(const TensorMap& tensors, std::string_view name, const TensorType& type) {
  const Tensor& tensor = require_tensor(tensors, name);
  const TensorType found{tensor.dtype(), tensor.shape()};
  if (found != type) refuse("the tensor '{}' is {}, but must be {}", name, to_string(found), to_string(type));
  return tensor;
}

// One scale for each row, from a tensor that has one for all rows or one for each half of them.
std::vector<float> read_tensor_scale(const TensorMap& tensors, std::string_view name, int64_t rows) {
  const Tensor& scale = require_tensor(tensors, name);
  const bool halves = scale.size() == 2 && rows % 2 == 0;
  if (scale.dtype() != DType::F32 || (scale.size() != 1 && !halves)) {
    refuse(
        "the tensor '{}' is {}{}, but must be one F32 scale, or two for the halves of an even number of rows",
        name, to_string(scale.dtype()), to_string(scale.shape()));
  }
  std::vector<float> spread(rows, scale.values<float>().front());
  std::fill(spread.begin() + rows / 2, spread.end(), scale.values<float>().back());
  return spread;
}

std::vector<float> read_row_scale(const TensorMap& tensors, std::string_view name, int64_t rows) {
  const bool column = require_tensor(tensors, name).rank() == 2;
  return to_floats(require_typed(tensors, name, {DType::F32, column ? Shape{rows, 1} : Shape{rows}}));
}

Tensor read_zero_points(const TensorMap& tensors, std::string_view name, const Shape& grid) {
  if (tensors.contains(name)) return require_typed(tensors, name, {DType::U8, grid});
  Tensor zero(DType::U8, grid);
  std::ranges::fill(zero.mutable_values<uint8_t>(), kDefaultZeroPoint);
  return zero;
}

// The shapes of scales are all that tells activations from weights.
TensorTypes stored_types(std::string_view name, const Quantization& quantization, int64_t rows, int64_t cols,
                         bool activation) {
  TensorTypes types{{std::string(name), code_type(*quantization.element, rows, cols)}};
  if (!quantization.scaled()) return types;
  Shape scale = activation ? Shape{rows, 1} : Shape{rows};
  if (quantization.per_tensor()) scale = activation ? Shape{1, 1} : Shape{};
  if (quantization.blocked()) scale = block_grid(quantization, rows, cols);
  types[suffixed(name, "_scale")] = {quantization.scale->storage, scale};
  if (quantization.zero_point) types[suffixed(name, "_zero")] = {DType::U8, scale};
  if (quantization.global_scale)
    types[suffixed(name, "_scale2")] = {DType::F32,
                                        activation ? Shape{quantization.global_per_row ? rows : 1} : Shape{}};
  return types;
}

// The scale of all rows, or of each half of them.
Tensor write_tensor_scale(const Matrix& matrix, const Shape& shape) {
  const int64_t parts = element_count(shape);
  std::vector<float> scales(parts, 1.0F);
  for (int64_t row = 0; row < std::ssize(matrix.row_scale); ++row) {
    const int64_t part = row * parts / matrix.rows;
    const bool first = row == 0 || (row - 1) * parts / matrix.rows != part;
    if (!first && float_bits(scales[part]) != float_bits(matrix.row_scale[row])) {
      throw std::logic_error("rows with different scales cannot be stored under one");
    }
    scales[part] = matrix.row_scale[row];
  }
  return f32_tensor(shape, scales);
}

TensorMap write_matrix(const Matrix& matrix, std::string_view name, const Quantization& quantization,
                       bool activation, bool halves) {
  const TensorTypes types = stored_types(name, quantization, matrix.rows, matrix.cols, activation);
  TensorMap tensors{{std::string(name), matrix.codes}};
  const std::string scale = suffixed(name, "_scale");
  if (quantization.blocked()) {
    tensors[scale] = matrix.block_scale;
  } else if (quantization.scaled() && !quantization.per_tensor()) {
    tensors[scale] = f32_tensor(types.at(scale).shape, matrix.row_scale);
  }
  if (quantization.takes_static_scale()) {
    const std::string whole = quantization.global_scale ? suffixed(name, "_scale2") : scale;
    tensors[whole] = write_tensor_scale(matrix, halves ? Shape{2} : types.at(whole).shape);
  }
  if (quantization.global_per_row)
    tensors[suffixed(name, "_scale2")] = f32_tensor({matrix.rows}, matrix.row_scale);
  if (quantization.zero_point) tensors[suffixed(name, "_zero")] = matrix.zero;
  return tensors;
}

Matrix without_data(const Matrix& matrix, int64_t rows) {
  return {matrix.format, rows, matrix.cols, {}, matrix.scale_format, matrix.block_rows, matrix.block_cols};
}

MOECHECK_VECTORIZED
void scale_blocks(float* values, int64_t count, int64_t block, const float* scales, const uint8_t* zeros,
                  float row_scale) {
  for (int64_t begin = 0, index = 0; begin < count; begin += block, ++index) {
    const int64_t end = count - begin < block ? count : begin + block;
    const float zero = zeros != nullptr ? static_cast<float>(zeros[index]) : 0.0F;
    const float scale = scales[index] * row_scale;
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) values[i] = (values[i] - zero) * scale;
  }
}

}  // namespace

Matrix dense_matrix(const Tensor& values) {
  if (values.rank() != 2) refuse("a matrix must have two axes, not the shape {}", to_string(values.shape()));
  return {&float_format(values.dtype()), values.dim(0), values.dim(1), values};
}

Matrix read_matrix(const TensorMap& tensors, std::string_view name, const Quantization& quantization,
                   int64_t cols) {
  const Tensor& codes = require_tensor(tensors, name);
  if (codes.rank() != 2)
    refuse("the tensor '{}' must have two axes, not the shape {}", name, to_string(codes.shape()));
  const int64_t rows = codes.dim(0);
  Matrix matrix{quantization.element, rows, cols,
                require_typed(tensors, name, code_type(*quantization.element, rows, cols))};
  const std::string scale = suffixed(name, "_scale");
  if (quantization.blocked()) {
    const Shape grid = block_grid(quantization, rows, cols);
    matrix.scale_format = quantization.scale;
    matrix.block_rows = quantization.block_rows;
    matrix.block_cols = quantization.block_cols;
    matrix.block_scale = require_typed(tensors, scale, {quantization.scale->storage, grid});
    if (quantization.zero_point) matrix.zero = read_zero_points(tensors, suffixed(name, "_zero"), grid);
    if (quantization.global_scale)
      matrix.row_scale = (quantization.global_per_row ? read_row_scale : read_tensor_scale)(
          tensors, suffixed(name, "_scale2"), rows);
  } else if (quantization.per_tensor()) {
    matrix.row_scale = read_tensor_scale(tensors, scale, rows);
  } else if (quantization.scaled()) {
    matrix.row_scale = read_row_scale(tensors, scale, rows);
  }
  return matrix;
}

TensorTypes weight_types(std::string_view name, const Quantization& quantization, int64_t rows,
                         int64_t cols) {
  return stored_types(name, quantization, rows, cols, false);
}

TensorMap write_weight(const Matrix& matrix, std::string_view name, const Quantization& quantization,
                       bool halves) {
  return write_matrix(matrix, name, quantization, false, halves);
}

TensorTypes activation_types(std::string_view name, const Quantization& quantization, int64_t rows,
                             int64_t cols) {
  return stored_types(name, quantization, rows, cols, true);
}

TensorMap write_activation(const Matrix& matrix, std::string_view name, const Quantization& quantization) {
  return write_matrix(matrix, name, quantization, true, false);
}

Matrix gather_rows(const Matrix& matrix, std::span<const int64_t> rows) {
  if (matrix.block_rows != 1) throw std::logic_error("gather_rows: blocks must be one row high");
  Matrix result = without_data(matrix, std::ssize(rows));
  result.codes = matrix.codes.gather(rows);
  if (matrix.block_scale) result.block_scale = matrix.block_scale.gather(rows);
  if (matrix.zero) result.zero = matrix.zero.gather(rows);
  if (!matrix.row_scale.empty()) {
    result.row_scale.reserve(rows.size());
    for (const int64_t row : rows) result.row_scale.push_back(matrix.row_scale[row]);
  }
  return result;
}

Matrix slice_rows(const Matrix& matrix, int64_t begin, int64_t end) {
  if (begin % matrix.block_rows != 0) throw std::logic_error("slice_rows: the first row must start a block");
  Matrix result = without_data(matrix, end - begin);
  result.codes = matrix.codes.slice(begin, end);
  const int64_t first_block = begin / matrix.block_rows;
  const int64_t end_block = ceil_div(end, matrix.block_rows);
  if (matrix.block_scale) result.block_scale = matrix.block_scale.slice(first_block, end_block);
  if (matrix.zero) result.zero = matrix.zero.slice(first_block, end_block);
  if (!matrix.row_scale.empty())
    result.row_scale.assign(matrix.row_scale.begin() + begin, matrix.row_scale.begin() + end);
  return result;
}

void dequantize_row(const Matrix& matrix, int64_t row, std::span<float> values) {
  if (row < 0 || row >= matrix.rows || std::ssize(values) < matrix.cols) {
    throw std::out_of_range("dequantize_row: no such row, or no room for it");
  }
  decode_run(*matrix.format, matrix.codes.bytes().data() + row * stored_bytes(*matrix.format, matrix.cols),
             values.first(matrix.cols));
  const float row_scale = matrix.row_scale.empty() ? 1.0F : matrix.row_scale[row];
  if (!matrix.block_scale) {
    if (!matrix.row_scale.empty())
      scale_blocks(values.data(), matrix.cols, matrix.cols, &row_scale, nullptr, 1);
    return;
  }
  const int64_t blocks = matrix.block_scale.dim(1);
  const int64_t first = row / matrix.block_rows * blocks;
  std::vector<float> scales(blocks);
  decode_run(*matrix.scale_format,
             matrix.block_scale.bytes().data() + stored_bytes(*matrix.scale_format, first), scales);
  const uint8_t* zeros = matrix.zero ? matrix.zero.values<uint8_t>().data() + first : nullptr;
  scale_blocks(values.data(), matrix.cols, matrix.block_cols, scales.data(), zeros, row_scale);
}

Tensor dequantize(const Matrix& matrix) {
  Tensor result = Tensor::uninitialized(DType::F32, {matrix.rows, matrix.cols});
  const std::span<float> values = result.mutable_values<float>();
  for_each_row_range(matrix.rows, matrix.cols, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      dequantize_row(matrix, row, values.subspan(row * matrix.cols, matrix.cols));
  });
  return result;
}

void for_each_row_range(int64_t rows, int64_t cols, int64_t multiple,
                        const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kElementsPerTask = int64_t{1} << 17;
  const int64_t step = round_up(ceil_div(kElementsPerTask, std::max<int64_t>(cols, 1)), multiple);
  parallel_for(ceil_div(rows, step),
               [&](int64_t task) { body(task * step, std::min(rows, (task + 1) * step)); });
}

}  // namespace moecheck
