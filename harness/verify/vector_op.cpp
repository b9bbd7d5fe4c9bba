#include "harness/verify/vector_op.h"

#include "reference/core/names.h"

namespace moecheck {
namespace {

std::vector<VectorOp> all_vector_ops() {
  std::vector<VectorOp> ops;
  for (const std::vector<VectorOp>& table :
       {quantization_vector_ops(), layout_vector_ops(), routing_vector_ops(), matrix_unit_vector_ops(),
        layer_vector_ops()}) {
    ops.insert(ops.end(), table.begin(), table.end());
  }
  return ops;
}

}  // namespace

const VectorOp& find_vector_op(std::string_view name) {
  static const std::vector<VectorOp> ops = all_vector_ops();
  return find_by_name(ops, name, "op");
}

}  // namespace moecheck
