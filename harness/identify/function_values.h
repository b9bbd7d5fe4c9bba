// The ways in which kernels evaluate an activation and a quantizer.
#pragma once

#include "harness/identify/choices.h"

namespace moecheck {

// `math` with each formula that is known for this kind of activation, the most plausible first.
std::vector<ActivationMath> math_values(const Activation& activation, const ActivationMath& math);

// The shipped variants, also dividing as `current` does, and `current` dividing in each way. With `all`, each
// in each way.
std::vector<std::string> shipped_quantizer_values(const Quantization& target, bool static_scale,
                                                  const std::string& current, bool all = false);
// Near relatives of the shipped variants, legal or not.
std::vector<std::string> odd_quantizer_values(const Quantization& target, bool static_scale);

}  // namespace moecheck
