// One output of a GEMM at a time: the scalar twin, which also does the outputs that fast paths leave.
#pragma once

#include <vector>

#include "reference/gemm/plan.h"

namespace moecheck {

struct ScalarRow {
  std::vector<float> values;        // as the unit sees them
  std::vector<float> block_scales;  // one beside each value; 1 where there is none to apply
  const Format* scale_format = nullptr;
  float row_scale = 1;
};

ScalarRow read_row(const Matrix& matrix, const OperandPlan& operand, int64_t row);

// Computes each output that is NaN in `out`, and leaves the others.
void compute_nan_outputs(const GemmPlan& plan, const Matrix& a, const Matrix& b, std::span<float> out);

}  // namespace moecheck
