#include "call.h"

#include <functional>
#include <numeric>

namespace hip_backend {

Rows Call::rows(const std::string& name) const {
  const Element type = by_float_type(name, Element::Bf16, Element::Fp16, Element::F32);
  const int columns = size(name, 1);
  return {tensor(name).data, size(name, 0), tensor(name).strides[0], columns, type};
}

int64_t element_count(const DLTensor& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + tensor.ndim, int64_t{1}, std::multiplies());
}

}  // namespace hip_backend
