#include "call.h"

#include <algorithm>

namespace cpu_backend {

const DLTensor& required_input(const Call& call, const std::string& name) {
  const DLTensor* tensor = moecheck_input(&call, name.c_str());
  if (tensor == nullptr) throw std::runtime_error("the input '" + name + "' is missing");
  return *tensor;
}

const DLTensor& required_output(const Call& call, const char* name) {
  const DLTensor* tensor = moecheck_output(&call, name);
  if (tensor == nullptr) throw std::runtime_error(std::string("the output '") + name + "' is missing");
  return *tensor;
}

int choice(const Call& call, const char* key, std::initializer_list<std::string_view> names) {
  const char* value = moecheck_text(&call, key, nullptr);
  if (value == nullptr) return 0;
  const auto* found = std::ranges::find(names, std::string_view(value));
  if (found == names.end()) throw Unsupported(std::string(key) + " " + value);
  return static_cast<int>(found - names.begin());
}

Type float_parameter(const Call& call, const char* key, Type fallback) {
  if (moecheck_find_param(&call, key) == nullptr) return fallback;
  return static_cast<Type>(choice(call, key, {"f32", "bf16", "fp16"}));
}

int64_t element_count(const DLTensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) count *= tensor.shape[axis];
  return count;
}

Type float_type(const DLTensor& tensor) {
  const DLDataType type = tensor.dtype;
  if (type.code == kDLBfloat && type.bits == 16) return Type::Bf16;
  if (type.code == kDLFloat && type.bits == 16) return Type::Fp16;
  if (type.code == kDLFloat && type.bits == 32) return Type::F32;
  throw Unsupported("values that are not float32, bfloat16 or float16");
}

void load_row(const DLTensor& matrix, int64_t row, std::span<float> values) {
  load(float_type(matrix), matrix.data, row * matrix.strides[0], values);
}

Rows load_rows(const DLTensor& matrix) {
  Rows rows(matrix.shape[0], matrix.shape[1]);
  for (int64_t row = 0; row < rows.count; ++row) load_row(matrix, row, rows[row]);
  return rows;
}

std::vector<float> load_all(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  if (tensor->ndim == 2) return load_rows(*tensor).values;
  std::vector<float> values(element_count(*tensor));
  load(float_type(*tensor), tensor->data, 0, values);
  return values;
}

int64_t load_integer(const DLTensor& tensor, int64_t row, int64_t column) {
  const int64_t index = row * tensor.strides[0] + column;
  return tensor.dtype.bits == 64 ? static_cast<const int64_t*>(tensor.data)[index]
                                 : static_cast<const int32_t*>(tensor.data)[index];
}

void store_values(const DLTensor* output, int64_t first, std::span<const float> values) {
  if (output != nullptr) store(float_type(*output), values, output->data, first);
}

}  // namespace cpu_backend
