#include "call.h"

#include <functional>
#include <numeric>

namespace hip_backend {

const DLTensor& Call::tensor(const std::string& name) const {
  if (!has(name)) throw std::invalid_argument("the tensor '" + name + "' is missing");
  return *moecheck_input(abi_, name.c_str());
}

int Call::size(const std::string& name, int axis) const {
  // Kernels count a row's bits in an int.
  constexpr int64_t kLongestAxis = int64_t{1} << 26;
  const DLTensor& found = tensor(name);
  if (axis < 0) axis += found.ndim;
  if (axis < 0 || axis >= found.ndim) throw std::invalid_argument("'" + name + "' has too few axes");
  require(found.shape[axis] <= kLongestAxis, "'" + name + "' has an axis longer than 2^26");
  return static_cast<int>(found.shape[axis]);
}

Rows Call::rows(const std::string& name) const {
  const DLTensor& found = tensor(name);
  const auto is = [&](int code, int bits) { return found.dtype.code == code && found.dtype.bits == bits; };
  require(is(kDLBfloat, 16) || is(kDLFloat, 16) || is(kDLFloat, 32),
          "'" + name + "' must be bf16, fp16 or float32");
  const int columns = size(name, 1);
  const Element wide = is(kDLFloat, 16) ? Element::Fp16 : Element::F32;
  return {found.data, size(name, 0), found.strides[0], columns, is(kDLBfloat, 16) ? Element::Bf16 : wide};
}

int64_t element_count(const DLTensor& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + tensor.ndim, int64_t{1}, std::multiplies());
}

}  // namespace hip_backend
