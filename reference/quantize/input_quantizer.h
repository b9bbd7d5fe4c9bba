#pragma once

#include <optional>
#include <string>

#include "reference/formats/matrix.h"

namespace moecheck {

// How the input of a GEMM is quantized.
struct InputQuantizer {
  Quantization quantization;
  std::string variant;  // "none": the values go in as they are
  std::optional<float> static_scale;
  float tensor_amax = 0;  // for the caller to fill in, if needs_tensor_amax()

  bool active() const { return quantization.scaled() && variant != "none"; }
  bool needs_tensor_amax() const { return active() && quantization.takes_static_scale() && !static_scale; }
  Matrix operator()(const Tensor& values) const;
};

// An empty `variant` is the scheme's default. `static_scale` may be absent.
InputQuantizer input_quantizer(const Scheme& scheme, std::string variant, const Tensor& static_scale = {});

}  // namespace moecheck
