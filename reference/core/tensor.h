#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace moecheck {

// How elements are stored. Codes of 8 bits or fewer are U8; their Format says what they mean.
enum class DType : uint8_t { Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64 };

size_t byte_width(DType dtype);
std::string to_string(DType dtype);  // as safetensors spells it
DType parse_dtype(std::string_view name);

using Shape = std::vector<int64_t>;

// Refuses negative dimensions and products past 2^56.
int64_t element_count(const Shape& shape);
std::string to_string(const Shape& shape);  // "[2,3]"

// 0, 1, ..., count - 1.
inline std::vector<int64_t> count_up(int64_t count) {
  std::vector<int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// A contiguous row-major array. Copies and slices share their elements, so write only to a tensor that you
// have just made or cloned. The default value is "absent".
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, Shape shape);  // zeros
  static Tensor uninitialized(DType dtype, Shape shape);
  // Borrows `data`, which is aligned to the element size and which `owner` keeps alive.
  static Tensor view(DType dtype, Shape shape, const void* data, std::shared_ptr<const void> owner);
  static Tensor from_bytes(DType dtype, Shape shape, std::span<const std::byte> bytes);
  template <typename T>
  static Tensor from_values(DType dtype, Shape shape, const std::vector<T>& values) {
    return from_bytes(dtype, std::move(shape), std::as_bytes(std::span(values)));
  }

  explicit operator bool() const { return present_; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t dim(int axis) const;  // a negative axis counts from the last
  int64_t size() const { return size_; }

  std::span<const std::byte> bytes() const { return {data_, size_ * byte_width(dtype_)}; }
  std::span<std::byte> mutable_bytes() { return {data_, size_ * byte_width(dtype_)}; }
  template <typename T>
  std::span<const T> values() const {
    check_width(sizeof(T));
    return {reinterpret_cast<const T*>(data_), static_cast<size_t>(size_)};
  }
  template <typename T>
  std::span<T> mutable_values() {
    check_width(sizeof(T));
    return {reinterpret_cast<T*>(data_), static_cast<size_t>(size_)};
  }

  Tensor operator[](int64_t index) const;          // without the first axis
  Tensor slice(int64_t begin, int64_t end) const;  // along the first axis
  Tensor reshaped(Shape shape) const;
  Tensor reinterpreted(DType dtype, Shape shape) const;  // the same bytes
  Tensor clone() const;
  Tensor gather(std::span<const int64_t> indices) const;  // a copy of these entries of the first axis

  // Tensors are equal if they have the same type, shape and bytes.
  bool operator==(const Tensor& other) const;

 private:
  void check_width(size_t width) const;

  bool present_ = false;
  DType dtype_ = DType::U8;
  Shape shape_;
  int64_t size_ = 0;
  std::byte* data_ = nullptr;
  std::shared_ptr<const void> owner_;
};

using TensorMap = std::map<std::string, Tensor, std::less<>>;

// The tensor of that name, or an absent one.
Tensor find_tensor(const TensorMap& tensors, std::string_view name);
// Refuses when it is missing.
const Tensor& require_tensor(const TensorMap& tensors, std::string_view name);

// A tensor's type and shape, without its data.
struct TensorType {
  DType dtype = DType::U8;
  Shape shape;
  bool operator==(const TensorType&) const = default;
};
using TensorTypes = std::map<std::string, TensorType, std::less<>>;

TensorTypes types_of(const TensorMap& tensors);
// The bytes of all these tensors. It is a double, since it serves estimates and must not overflow.
double byte_size(const TensorTypes& types);
std::string to_string(const TensorType& type);  // "BF16[2,3]"

}  // namespace moecheck
