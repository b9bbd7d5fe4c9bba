// One output of a GEMM at a time: the scalar twin, which also does the outputs that fast paths leave.
#pragma once

#include "reference/gemm/plan.h"

namespace moecheck {

// Computes each output that is NaN in `out`, and leaves the others.
void compute_nan_outputs(const GemmPlan& plan, const Matrix& a, const Matrix& b, std::span<float> out);

}  // namespace moecheck
