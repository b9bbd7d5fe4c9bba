#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "reference/core/params.h"
#include "reference/core/tensor.h"

namespace moecheck {

struct VectorOp {
  std::string_view name;
  // Takes the file's parameters (null values dropped, lists joined by commas) and its inputs, but never its
  // expected outputs. Returns tensors named and typed as the file's. Throws InputError to refuse.
  std::function<TensorMap(const Params& params, const TensorMap& inputs)> run;
};

// The ops of docs/ops.md.
std::vector<VectorOp> vector_ops();

}  // namespace moecheck
