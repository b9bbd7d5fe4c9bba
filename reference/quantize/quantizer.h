// Quantizers: how values become the codes and scales of a Quantization.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/formats/matrix.h"

namespace moecheck {

// A `variant` below is the name of a known quantizer, or a vendor's own as fields (docs/profiles.md). One
// that cannot make that Quantization is refused.

// Quantizes a 2-D tensor of F32, BF16 or F16. `static_scale` is the given per-tensor or global scale, which
// multiplies on dequantization. An unscaled Quantization just rounds to its element format.
Matrix quantize(const Tensor& values, const Quantization& quantization, std::string_view variant,
                std::optional<float> static_scale = {});

// Quantizes rows that are part of a larger tensor, whose largest magnitude is `tensor_amax`.
Matrix quantize_part(const Tensor& values, const Quantization& quantization, std::string_view variant,
                     std::optional<float> static_scale, float tensor_amax);

// The variant that stands for the scheme when nobody names one.
std::string default_activation_quantizer(const Quantization& quantization, bool has_static_scale);
std::string default_weight_quantizer(const Quantization& quantization);

// Every variant that a kernel ships for these activations, the default first. Just "none" when unscaled.
std::vector<std::string> legal_quantizers(const Quantization& quantization, bool has_static_scale);

}  // namespace moecheck
