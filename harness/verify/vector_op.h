// Test vectors name their ops after the upstream functions they came from. These private tables map each to
// the reference's general mechanisms.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "reference/core/params.h"
#include "reference/core/tensor.h"

namespace moecheck {

struct VectorOp {
  std::string_view name;
  // From the file's parameters (null values dropped, lists joined by commas) and its inputs, never its
  // expected outputs, to tensors named and typed as the file's. Throws InputError to refuse.
  std::function<TensorMap(const Params& params, const TensorMap& inputs)> run;
};

std::vector<VectorOp> quantization_vector_ops();
std::vector<VectorOp> layout_vector_ops();
std::vector<VectorOp> routing_vector_ops();
std::vector<VectorOp> matrix_unit_vector_ops();
std::vector<VectorOp> layer_vector_ops();

// From any of these tables. Refuses an unknown name.
const VectorOp& find_vector_op(std::string_view name);

}  // namespace moecheck
