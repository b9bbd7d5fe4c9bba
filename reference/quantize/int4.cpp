#include "reference/quantize/int4.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "reference/core/error.h"
#include "reference/formats/codec.h"

namespace moecheck {
namespace {

struct Range {
  float scale = 0;
  float zero = 8;
};

// Adding and removing 1.5 * 2^23 rounds to an integer, to nearest even. Larger values stay large.
float nearest_integer(float value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

Range group_range(std::span<const float> group, const Format& format, const QuantizerFields& fields) {
  const auto rounded = [&format](float value) { return round_to(format, value); };
  const auto [low, high] = std::ranges::minmax(group);
  if (!fields.asymmetric) return {std::max(std::fabs(rounded(high / 7)), std::fabs(rounded(low / 8)))};
  const float scale = rounded(std::max(rounded(high - low), rounded(fields.amax_floor)) / 15);
  return {scale, std::fmin(nearest_integer(std::fabs(rounded(low / scale))), 15.0F)};
}

void group_to_codes(std::span<float> group, const Range& range, const Format& format) {
  for (float& value : group) value = range.scale == 0 ? 0 : value / range.scale;
  round_all(format, group);
  for (float& value : group) value = nearest_integer(value) + range.zero;
}

}  // namespace

Matrix quantize_int4(const Matrix& dense, const Quantization& quantization, const QuantizerFields& fields) {
  const Format& format = *quantization.scale;
  const int64_t group = quantization.block_cols;
  const int64_t groups = ceil_div(dense.cols, group);
  const int64_t row_bytes = stored_bytes(kUint4, dense.cols);
  Matrix result{&kUint4,
                dense.rows,
                dense.cols,
                Tensor(DType::U8, {dense.rows, row_bytes}),
                &format,
                1,
                group,
                Tensor(format.storage, {dense.rows, groups}),
                Tensor(DType::U8, {dense.rows, groups})};
  for_each_row_range(dense.rows, dense.cols, 1, [&](int64_t begin, int64_t end) {
    std::vector<float> values(dense.cols);
    std::vector<float> scales(groups);
    for (int64_t row = begin; row < end; ++row) {
      dequantize_row(dense, row, values);
      for (int64_t index = 0; index < groups; ++index) {
        const std::span<float> part =
            std::span(values).subspan(index * group, std::min(group, dense.cols - index * group));
        const Range range = group_range(part, format, fields);
        group_to_codes(part, range, format);
        scales[index] = range.scale;
        result.zero.mutable_values<uint8_t>()[row * groups + index] = static_cast<uint8_t>(range.zero);
      }
      encode_run(kUint4, values, result.codes.mutable_bytes().data() + row * row_bytes);
      encode_run(format, scales,
                 result.block_scale.mutable_bytes().data() + stored_bytes(format, row * groups));
    }
  });
  return result;
}

Tensor pack_int4(const Tensor& codes, Int4Packing packing) {
  const int64_t rows = codes.dim(0);
  const int64_t cols = codes.dim(1) * 2;
  const bool gptq = packing == Int4Packing::Gptq;
  if ((gptq ? cols : rows) % 8 != 0) {
    refuse("a word holds 8 INT4 codes, so the {} must be a multiple of 8, not {}", gptq ? "columns" : "rows",
           gptq ? cols : rows);
  }
  Tensor packed(DType::I32, gptq ? Shape{cols / 8, rows} : Shape{cols, rows / 8});
  const std::span<const uint8_t> bytes = codes.values<uint8_t>();
  const std::span<uint32_t> words = packed.mutable_values<uint32_t>();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      const uint32_t code = (bytes[(row * cols + col) / 2] >> (col % 2 * 4)) & 15;
      const int64_t word = gptq ? col / 8 * rows + row : (col * rows + row) / 8;
      const int64_t nibble = gptq ? col % 8 : row % 2 * 4 + row % 8 / 2;
      words[word] |= code << (4 * nibble);
    }
  }
  return packed;
}

}  // namespace moecheck
