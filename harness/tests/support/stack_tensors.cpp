#include "harness/tests/support/stack_tensors.h"

#include <algorithm>

#include "reference/core/error.h"

namespace moecheck {

Tensor stack_tensors(const std::vector<Tensor>& parts) {
  if (parts.empty()) refuse("at least one expert or rank is needed");
  const TensorType type{parts.front().dtype(), parts.front().shape()};
  Shape shape = type.shape;
  shape.insert(shape.begin(), std::ssize(parts));
  Tensor stacked = Tensor::uninitialized(type.dtype, shape);
  std::byte* next = stacked.mutable_bytes().data();
  for (const Tensor& part : parts) {
    const TensorType found{part.dtype(), part.shape()};
    if (found != type)
      refuse("tensors of {} and {} do not belong together", to_string(type), to_string(found));
    next = std::ranges::copy(part.bytes(), next).out;
  }
  return stacked;
}

}  // namespace moecheck
