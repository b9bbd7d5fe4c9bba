// What loaders do to a checkpoint's weights before a kernel sees them. To quantize 16-bit weights on loading,
// slice them for the rank first, then call quantize() with default_weight_quantizer(): that is Kunlun's
// per-channel INT8, and SGLang's per-tensor FP8.
#pragma once

#include <vector>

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

// The values of `matrix`, rounded to a 16-bit or 32-bit format.
Tensor dequantize_to(const Format& format, const Matrix& matrix);
// Dequantizes to bf16 and quantizes again with the default weight quantizer: block FP8 to MXFP4, for one.
Matrix requantize_through_bf16(const Matrix& weight, const Quantization& target);

// The factors that TRT-LLM's kernels take, each F32 [experts].
struct TrtllmScales {
  Tensor gate;       // for the gate half of GEMM1's accumulators
  Tensor linear;     // for the other half; it also quantizes GEMM2's input
  Tensor output;     // for GEMM2's accumulators
  Tensor x_divisor;  // NVFP4's global scales
  Tensor act_divisor;
};
// Computes the factors from each expert's dequantization scales. One input scale may serve all experts.
TrtllmScales trtllm_scales(const std::vector<float>& x_scale, const std::vector<float>& w13_scale,
                           const std::vector<float>& act_scale, const std::vector<float>& w2_scale);

}  // namespace moecheck
