// Test vectors from other projects name their ops after the functions that they came from. These tables map
// each to the reference's general mechanisms.
#pragma once

#include "harness/verify/vector_op.h"

namespace moecheck {

std::vector<VectorOp> quantization_vector_ops();
std::vector<VectorOp> layout_vector_ops();
std::vector<VectorOp> matrix_unit_vector_ops();

}  // namespace moecheck
