#include "call.h"

#include <algorithm>

#include "errors.h"

namespace cuda_backend {
namespace {

// Leaves room to round any size up to whole tiles in an int.
constexpr int64_t kLargestAxis = int64_t{1} << 28;

}  // namespace

std::string_view Call::text(const std::string& key, const char* fallback) const {
  return moecheck_text(call_, key.c_str(), fallback);
}

int64_t Call::integer(const std::string& key, int64_t fallback) const {
  return moecheck_int(call_, key.c_str(), fallback);
}

float Call::real(const std::string& key, float fallback) const {
  return static_cast<float>(moecheck_real(call_, key.c_str(), fallback));
}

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

const DLTensor& Call::tensor(const std::string& input) const {
  const DLTensor* found = moecheck_input(call_, input.c_str());
  if (found == nullptr) throw std::invalid_argument("the tensor '" + input + "' is missing");
  return *found;
}

int Call::size(const std::string& input, int axis) const {
  const DLTensor& found = tensor(input);
  const int index = axis < 0 ? found.ndim + axis : axis;
  if (index < 0 || index >= found.ndim) throw std::invalid_argument("'" + input + "' has too few axes");
  require(found.shape[index] <= kLargestAxis, "'" + input + "' has an axis longer than 2^28");
  return static_cast<int>(found.shape[index]);
}

int Call::row_count(const std::string& input) const {
  int64_t count = 1;
  for (int axis = 0; axis + 1 < tensor(input).ndim; ++axis) {
    count *= size(input, axis);
    require(count <= kLargestAxis, "'" + input + "' has more than 2^28 rows");
  }
  return static_cast<int>(count);
}

Rows Call::rows(const std::string& input) const {
  const DLTensor& found = tensor(input);
  const DLDataType type = found.dtype;
  const bool is_bf16 = type.code == kDLBfloat && type.bits == 16;
  require(is_bf16 || (type.code == kDLFloat && (type.bits == 16 || type.bits == 32)),
          "'" + input + "' must be bf16, fp16 or float32");
  require(found.ndim >= 2, "'" + input + "' must have rows");
  const Dtype dtype = is_bf16 ? Dtype::Bf16 : type.bits == 16 ? Dtype::Fp16 : Dtype::F32;
  return {found.data, row_count(input), found.strides[found.ndim - 2], size(input, -1), dtype};
}

}  // namespace cuda_backend
