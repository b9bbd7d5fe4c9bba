#pragma once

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

}  // namespace moecheck
