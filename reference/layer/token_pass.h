#pragma once

#include "reference/layer/layer_plan.h"

namespace moecheck {

// Runs the steps in floating point, on a matrix with a row for each token. The result is F32.
Tensor run_token_steps(std::span<const TokenStep> steps, const Format& dtype, const Tensor& rows);

}  // namespace moecheck
