#pragma once

#include "reference/formats/convert.h"
#include "reference/formats/matrix.h"
#include "reference/formats/scheme.h"

namespace moecheck {

// The outputs of the op `quantize`, from the tensors of an activation "q" or from their types.
// A global scale is an output only if it is computed.
template <typename Map>
Map quantize_results(const Map& stored, const Quantization& target) {
  Map results{{"q", stored.at("q")}, {"scale", stored.at("q_scale")}};
  if (target.global_per_row) results["scale2"] = stored.at("q_scale2");
  return results;
}

// What those outputs stand for, in rows of so many values. An absent `static_scale` counts as 1.
inline Tensor dequantized_results(const TensorMap& results, const Quantization& target, int64_t width,
                                  const Tensor& static_scale) {
  TensorMap stored{{"q", require_tensor(results, "q")}, {"q_scale", require_tensor(results, "scale")}};
  stored["q_scale2"] = static_scale ? static_scale : f32_tensor({1}, std::array{1.0F});
  if (target.global_per_row) stored["q_scale2"] = require_tensor(results, "scale2");
  return dequantize(read_matrix(stored, "q", target, width));
}

}  // namespace moecheck
