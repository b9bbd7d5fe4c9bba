#include "reference/quantize/weight_preparation.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/quantize/group_quantizer.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {

Tensor dequantize_to(const Format& format, const Matrix& matrix) {
  const Tensor values = dequantize(matrix);
  return encode_all(format, values.shape(), values.values<float>());
}

std::vector<float> kunlun_row_maxima(const Matrix& int8_weight) {
  std::vector<float> maxima = int8_weight.row_scale;
  for (float& value : maxima) value *= max_value(kInt8);
  return maxima;
}

Tensor fnuz_codes(const Tensor& e4m3_codes) {
  constexpr uint8_t kNegativeZero = 0x80;
  Tensor codes = e4m3_codes.clone();
  const std::span<uint8_t> bytes = codes.mutable_values<uint8_t>();
  uint8_t* data = bytes.data();
#pragma omp simd
  for (size_t i = 0; i < bytes.size(); ++i) data[i] = data[i] == kNegativeZero ? 0 : data[i];
  return codes;
}

Tensor fnuz_scales(const Tensor& scales) {
  std::vector<float> values = to_floats(scales);
  for (float& value : values) value *= 2;
  return f32_tensor(scales.shape(), values);
}

Matrix to_fnuz(const Matrix& e4m3_weight) {
  if (e4m3_weight.format != &kE4m3 || (e4m3_weight.block_scale && e4m3_weight.scale_format != &kF32)) {
    refuse("only e4m3fn weights with float32 scales have an fnuz form");
  }
  Matrix result = e4m3_weight;
  result.format = &kE4m3Fnuz;
  result.codes = fnuz_codes(result.codes);
  if (result.block_scale) {
    result.block_scale = fnuz_scales(result.block_scale);
  } else {
    for (float& scale : result.row_scale) scale *= 2;
  }
  return result;
}

Matrix requantize_to_largest_scale(const Matrix& w13, const Format& old_scale_format) {
  Matrix old = w13;
  round_all(old_scale_format, old.row_scale);
  return quantize(dequantize_to(kFp16, old), {w13.format, &kF32, kWholeAxis, kWholeAxis}, "static",
                  largest_magnitude(w13.row_scale));
}

Matrix requantize_through_bf16(const Matrix& weight, const Quantization& target) {
  return quantize(dequantize_to(kBf16, weight), target, default_weight_quantizer(target));
}

TrtllmScales trtllm_scales(const std::vector<float>& x_scale, const std::vector<float>& w13_scale,
                           const std::vector<float>& act_scale, const std::vector<float>& w2_scale) {
  const size_t experts = w2_scale.size();
  const auto fits = [experts](const std::vector<float>& scale) {
    return scale.size() == 1 || scale.size() == experts;
  };
  if (w13_scale.size() != experts || !fits(x_scale) || !fits(act_scale)) {
    refuse(
        "TRT-LLM needs one w13 scale and one w2 scale for each expert, and input scales for one or for all");
  }
  const auto make = [&w2_scale] { return Tensor(DType::F32, {std::ssize(w2_scale)}); };
  TrtllmScales scales{make(), make(), make(), make(), make()};
  for (size_t expert = 0; expert < experts; ++expert) {
    const float x = x_scale[expert % x_scale.size()];
    const float act = act_scale[expert % act_scale.size()];
    scales.gate.mutable_values<float>()[expert] = w13_scale[expert] * x;
    scales.linear.mutable_values<float>()[expert] = (w13_scale[expert] * x) * (1 / act);
    scales.output.mutable_values<float>()[expert] = act * w2_scale[expert];
    scales.x_divisor.mutable_values<float>()[expert] = 1 / x;
    scales.act_divisor.mutable_values<float>()[expert] = 1 / act;
  }
  return scales;
}

}  // namespace moecheck
