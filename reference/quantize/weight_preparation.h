// What loaders do to a checkpoint's weights before a kernel sees them. To quantize 16-bit weights on loading,
// slice them for the rank first, then call quantize() with default_weight_quantizer(): that is Kunlun's
// per-channel INT8, and SGLang's per-tensor FP8.
#pragma once

#include <span>

#include "reference/formats/matrix.h"

namespace moecheck {

// Kunlun's operators take 127 * scale for each row of INT8 weights, which is not always the row's maximum.
std::vector<float> kunlun_row_maxima(const Matrix& int8_weight);

// e4m3fn to e4m3fnuz with the same values: -0 becomes 0, and weight and static input scales are doubled. The
// NaN codes become +-240, as upstream.
Tensor fnuz_codes(const Tensor& e4m3_codes);
Tensor fnuz_scales(const Tensor& scales);
Matrix to_fnuz(const Matrix& e4m3_weight);

// Requantizes an FP8 w13 whose halves have their own per-tensor scales to the larger one, through fp16, as
// vLLM and SGLang do. On a GPU the old scale may be rounded to fp16 first: `old_scale_format` says so.
Matrix requantize_to_largest_scale(const Matrix& w13, const Format& old_scale_format = kF32);

// Dequantizes to bf16 and quantizes again with the default weight quantizer: block FP8 to MXFP4, for one.
Matrix requantize_through_bf16(const Matrix& weight, const Quantization& target);

// TRT-LLM's per-expert factors, from the dequantization scales of the two GEMMs' inputs and weights.
struct TrtllmScales {
  float gate;    // for the gate half of GEMM1's accumulators
  float linear;  // for the other half; it also quantizes GEMM2's input
  float output;  // for GEMM2's accumulators
};
TrtllmScales trtllm_scales(float x_scale, float w13_scale, float act_scale, float w2_scale);

}  // namespace moecheck
