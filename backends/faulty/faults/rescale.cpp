#include "backends/faulty/faults/rescale.h"

#include "reference/formats/convert.h"

namespace moecheck::faulty {

Matrix quantize_rescaled(const Operand& operand,
                         const std::function<GroupScale(const GroupQuantizer&, const Group&)>& choose) {
  const InputQuantizer& given = operand.quantizer;
  const GroupQuantizer quantizer(given.quantization, given.variant, given.static_scale, given.tensor_amax);
  Matrix result = given(operand.values);
  std::vector<float> values = to_floats(operand.values);
  std::vector<float> scales;
  for (int64_t row = 0; row < result.rows; ++row) {
    const std::span<float> whole = std::span(values).subspan(row * result.cols, result.cols);
    const float row_amax = largest_magnitude(whole);
    for (int64_t first = 0; first < result.cols; first += result.block_cols) {
      const std::span<float> group = whole.subspan(first, std::min(result.block_cols, result.cols - first));
      const GroupScale scale = choose(quantizer, {row, first, largest_magnitude(group), row_amax});
      scales.push_back(scale.stored);
      for (float& value : group) value = decode(*result.format, quantizer.code(value, scale));
    }
  }
  result.codes = encode_all(*result.format, operand.values.shape(), values);
  result.block_scale = encode_all(*result.scale_format, result.block_scale.shape(), scales);
  return result;
}

}  // namespace moecheck::faulty
