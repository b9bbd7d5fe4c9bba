// One output of a GEMM at a time: the scalar twin, and what fast paths use for the outputs that they cannot
// do.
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

float scalar_output(const GemmPlan& plan, const ScalarRow& a, const ScalarRow& b);

}  // namespace moecheck
