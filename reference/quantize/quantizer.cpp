#include "reference/quantize/quantizer.h"

#include <algorithm>
#include <cmath>

#include "reference/formats/codec.h"
#include "reference/formats/convert.h"
#include "reference/formats/vectorized.h"
#include "reference/quantize/group_quantizer.h"
#include "reference/quantize/int4.h"

namespace moecheck {
namespace {

// Raises each of `amax` to the largest magnitude in its group of `values`.
MOECHECK_VECTORIZED
void raise_to_group_maxima(const float* values, int64_t count, int64_t group, float* amax) {
  for (int64_t begin = 0; begin < count; begin += group, ++amax) {
    const int64_t end = count - begin < group ? count : begin + group;
    int32_t largest = float_bits(*amax);
#pragma omp simd reduction(max : largest)
    for (int64_t i = begin; i < end; ++i) {
      const int32_t magnitude = float_bits(values[i]) & kF32MagnitudeMask;
      const int32_t number = blend(magnitude > kF32InfinityBits, 0, magnitude);
      largest = number > largest ? number : largest;
    }
    *amax = bits_float(largest);
  }
}

MOECHECK_VECTORIZED
void flush_subnormals(float* values, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = float_bits(values[i]);
    values[i] = bits_float(blend((bits & kF32InfinityBits) == 0, bits & ~kF32MagnitudeMask, bits));
  }
}

MOECHECK_VECTORIZED
void apply_scales(float* values, int64_t count, int64_t group, const GroupScale* scale) {
  for (int64_t begin = 0; begin < count; begin += group, ++scale) {
    const int64_t end = count - begin < group ? count : begin + group;
    const float operand = scale->operand;
    const float zero = scale->zero;
    if (scale->divides) {  // NOLINT(bugprone-branch-clone): the check cannot see into OpenMP loops
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) values[i] = values[i] / operand + zero;
    } else {
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) values[i] = values[i] * operand + zero;
    }
  }
}

MOECHECK_VECTORIZED
void clamp_all(float* values, int64_t count, float lowest, float highest, float for_nan) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = float_bits(values[i]);
    const int32_t magnitude = bits & kF32MagnitudeMask;
    const int32_t bound = blend(bits < 0, float_bits(lowest), float_bits(highest));
    const int32_t clamped = blend(magnitude > (bound & kF32MagnitudeMask), bound, bits);
    values[i] = bits_float(blend(magnitude > kF32InfinityBits, float_bits(for_nan), clamped));
  }
}

// GroupQuantizer::code() for a whole row, which is overwritten.
void encode_row(const GroupQuantizer& quantizer, std::span<float> row, int64_t group,
                std::span<const GroupScale> scales, std::byte* codes) {
  const QuantizerFields& fields = quantizer.fields();
  float for_nan = bits_float(kF32NanBits);
  if (fields.nan != NanRule::Keep) for_nan = fields.nan == NanRule::Max ? fields.qmax : quantizer.lowest();
  if (fields.flush) flush_subnormals(row.data(), std::ssize(row));
  apply_scales(row.data(), std::ssize(row), group, scales.data());
  round_all(*fields.product, row);
  clamp_all(row.data(), std::ssize(row), quantizer.lowest(), fields.qmax, for_nan);
  encode_run(*quantizer.quantization().element, row, codes, Overflow::Saturate, fields.rounding);
}

Matrix allocate_result(const Matrix& dense, const GroupQuantizer& quantizer) {
  const Quantization& quantization = quantizer.quantization();
  const TensorTypes types = weight_types("q", quantization, dense.rows, dense.cols);
  Matrix result{quantization.element, dense.rows, dense.cols,
                Tensor::uninitialized(types.at("q").dtype, types.at("q").shape)};
  if (quantization.blocked()) {
    result.scale_format = quantization.scale;
    result.block_rows = quantization.block_rows;
    result.block_cols = quantization.block_cols;
    result.block_scale = Tensor::uninitialized(types.at("q_scale").dtype, types.at("q_scale").shape);
  }
  if (!quantization.blocked() || quantization.global_scale)
    result.row_scale.assign(dense.rows, quantizer.global_scale());
  return result;
}

// Fills rows [begin, end) of `result`, one band of rows that share their scales at a time.
void quantize_rows(const Matrix& dense, GroupQuantizer quantizer, int64_t begin, int64_t end,
                   Matrix& result) {
  const bool blocked = quantizer.quantization().blocked();
  const int64_t group = blocked ? result.block_cols : dense.cols;
  const int64_t groups = blocked ? ceil_div(dense.cols, group) : 1;
  std::vector<float> values(dense.cols);
  std::vector<float> per_group(groups);
  std::vector<GroupScale> scales(groups);
  for (int64_t top = begin; top < end; top += result.block_rows) {
    const int64_t bottom = std::min(top + result.block_rows, end);
    std::ranges::fill(per_group, 0.0F);
    for (int64_t row = top; row < bottom; ++row) {
      dequantize_row(dense, row, values);
      raise_to_group_maxima(values.data(), dense.cols, group, per_group.data());
    }
    if (quantizer.quantization().global_per_row) {
      quantizer = quantizer.with_tensor_amax(std::ranges::max(per_group));
      result.row_scale[top] = quantizer.global_scale();
    }
    for (int64_t index = 0; index < groups; ++index) {
      scales[index] = quantizer.scale_for(per_group[index]);
      per_group[index] = scales[index].stored;
    }
    if (blocked) {
      const int64_t offset = stored_bytes(*result.scale_format, top / result.block_rows * groups);
      encode_run(*result.scale_format, per_group, result.block_scale.mutable_bytes().data() + offset);
    } else {
      result.row_scale[top] = per_group[0];
    }
    for (int64_t row = top; row < bottom; ++row) {
      if (bottom - top > 1) dequantize_row(dense, row, values);
      encode_row(quantizer, values, group, scales,
                 result.codes.mutable_bytes().data() + row * stored_bytes(*result.format, dense.cols));
    }
  }
}

float tensor_maximum(const Matrix& dense) {
  std::vector<float> of_rows(dense.rows);
  for_each_row_range(dense.rows, dense.cols, 1, [&](int64_t begin, int64_t end) {
    std::vector<float> values(dense.cols);
    for (int64_t row = begin; row < end; ++row) {
      dequantize_row(dense, row, values);
      of_rows[row] = largest_magnitude(values);
    }
  });
  return largest_magnitude(of_rows);
}

}  // namespace

float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  raise_to_group_maxima(values.data(), std::ssize(values), std::ssize(values), &largest);
  return largest;
}

Matrix quantize(const Tensor& values, const GroupQuantizer& quantizer) {
  const Matrix dense = dense_matrix(values);
  Matrix result = allocate_result(dense, quantizer);
  for_each_row_range(dense.rows, dense.cols, result.block_rows, [&](int64_t begin, int64_t end) {
    quantize_rows(dense, quantizer, begin, end, result);
  });
  return result;
}

Matrix quantize(const Tensor& values, const Quantization& quantization, std::string_view variant,
                std::optional<float> static_scale) {
  const bool needs_amax = quantization.takes_static_scale() && !static_scale;
  return quantize_part(values, quantization, variant, static_scale,
                       needs_amax ? tensor_maximum(dense_matrix(values)) : 0);
}

Matrix quantize_part(const Tensor& values, const Quantization& quantization, std::string_view variant,
                     std::optional<float> static_scale, float tensor_amax) {
  Matrix dense = dense_matrix(values);
  if (quantization.zero_point)
    return quantize_int4(dense, quantization, parse_quantizer(variant, quantization));
  if (quantization.scaled())
    return quantize(values, GroupQuantizer(quantization, variant, static_scale, tensor_amax));
  if (dense.format == quantization.element) return dense;
  return {quantization.element, dense.rows, dense.cols,
          encode_all(*quantization.element, values.shape(), to_floats(values))};
}

}  // namespace moecheck
