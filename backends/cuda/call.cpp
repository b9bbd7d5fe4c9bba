#include "call.h"

#include <algorithm>

namespace cuda_backend {

size_t Call::choice(const std::string& key, const char* fallback,
                    std::initializer_list<std::string_view> names) const {
  const std::string_view value = text(key, fallback);
  const auto* found = std::ranges::find(names, value);
  require(found != names.end(), key + " " + std::string(value) + " is not implemented");
  return found - names.begin();
}

Dtype Call::dtype(const std::string& key, const char* fallback) const {
  return static_cast<Dtype>(choice(key, fallback, {"bf16", "fp16", "f32"}));
}

int Call::row_count(const std::string& input) const {
  int64_t count = 1;
  for (int axis = 0; axis + 1 < tensor(input).ndim; ++axis) {
    count *= size(input, axis);
    require(count <= kLongestAxis, "'" + input + "' has more than 2^28 rows");
  }
  return static_cast<int>(count);
}

Rows Call::rows(const std::string& input) const {
  const DLTensor& found = tensor(input);
  const Dtype dtype = by_float_type(input, Dtype::Bf16, Dtype::Fp16, Dtype::F32);
  require(found.ndim >= 2, "'" + input + "' must have rows");
  return {found.data, row_count(input), found.strides[found.ndim - 2], size(input, -1), dtype};
}

}  // namespace cuda_backend
