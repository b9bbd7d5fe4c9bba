#include "harness/verify/vector_op.h"

#include "reference/core/names.h"

namespace moecheck {
namespace {

std::vector<VectorOp> all_vector_ops() {
  std::vector<VectorOp> ops;
  const auto add = [&](const std::vector<VectorOp>& table) {
    ops.insert(ops.end(), table.begin(), table.end());
  };
  add(quantization_vector_ops());
  add(layout_vector_ops());

  add(routing_vector_ops());

  add(matrix_unit_vector_ops());

  // layers

  return ops;
}

}  // namespace

const VectorOp& find_vector_op(std::string_view name) {
  static const std::vector<VectorOp> ops = all_vector_ops();
  return find_by_name(ops, name, "op");
}

}  // namespace moecheck
