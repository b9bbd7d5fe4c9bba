#pragma once

// The quantizers that a token meets before it reaches its experts.

#include "reference/layer/profile.h"
#include "reference/ops/problem.h"
#include "reference/quantize/input_quantizer.h"

namespace moecheck {

// The quantizer of a layer whose tokens travel in FP8.
InputQuantizer dispatch_quantizer(const Profile& profile);

// The sender's, if the routed experts take its codes as they are. It then stands in for the profile's
// x_quant.
std::optional<InputQuantizer> given_x_quantizer(const Problem& problem, const Profile& profile);

}  // namespace moecheck
