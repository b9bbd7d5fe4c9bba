#include "reference/core/tensor.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <new>
#include <stdexcept>

#include "reference/core/error.h"
#include "reference/core/huge_pages.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

constexpr EnumNames<DType, 13> kDTypeNames{
    "dtype", {"BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F16", "BF16", "F32", "F64"}};
constexpr std::array<size_t, 13> kByteWidths{1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8};
constexpr std::align_val_t kCacheLine{64};

}  // namespace

size_t byte_width(DType dtype) { return kByteWidths[static_cast<size_t>(dtype)]; }
std::string to_string(DType dtype) { return kDTypeNames.name(dtype); }
DType parse_dtype(std::string_view name) { return kDTypeNames.parse(name); }

int64_t element_count(const Shape& shape) {
  constexpr int64_t kMostElements = int64_t{1} << 56;
  int64_t nonzero_product = 1;
  bool is_empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0) refuse("the shape {} has a negative dimension", to_string(shape));
    if (extent > kMostElements / nonzero_product) refuse("the shape {} is too large", to_string(shape));
    is_empty |= extent == 0;
    nonzero_product *= std::max<int64_t>(extent, 1);
  }
  return is_empty ? 0 : nonzero_product;
}

std::string to_string(const Shape& shape) {
  std::vector<std::string> extents;
  extents.reserve(shape.size());
  for (const int64_t extent : shape) extents.push_back(std::to_string(extent));
  return "[" + join(extents) + "]";
}

Tensor::Tensor(DType dtype, Shape shape) : Tensor(uninitialized(dtype, std::move(shape))) {
  std::memset(data_, 0, bytes().size());
}

Tensor Tensor::uninitialized(DType dtype, Shape shape) {
  const size_t bytes = element_count(shape) * byte_width(dtype);
  void* data = ::operator new(bytes, kCacheLine);
  prefer_huge_pages(data, bytes);
  std::shared_ptr<void> owner(data, [](void* memory) { ::operator delete(memory, kCacheLine); });
  return view(dtype, std::move(shape), data, std::move(owner));
}

Tensor Tensor::view(DType dtype, Shape shape, const void* data, std::shared_ptr<const void> owner) {
  Tensor tensor;
  tensor.present_ = true;
  tensor.dtype_ = dtype;
  tensor.size_ = element_count(shape);
  tensor.shape_ = std::move(shape);
  tensor.data_ = static_cast<std::byte*>(const_cast<void*>(data));
  tensor.owner_ = std::move(owner);
  return tensor;
}

Tensor Tensor::from_bytes(DType dtype, Shape shape, std::span<const std::byte> bytes) {
  if (element_count(shape) * byte_width(dtype) != bytes.size()) {
    refuse("{} bytes do not make a tensor of {}{}", bytes.size(), to_string(dtype), to_string(shape));
  }
  Tensor tensor = uninitialized(dtype, std::move(shape));
  std::ranges::copy(bytes, tensor.data_);
  return tensor;
}

int64_t Tensor::dim(int axis) const {
  if (axis < -rank() || axis >= rank()) refuse("a tensor of shape {} has too few axes", to_string(shape_));
  return shape_[axis < 0 ? axis + rank() : axis];
}

Tensor Tensor::operator[](int64_t index) const {
  const Tensor entry = slice(index, index + 1);
  return entry.reshaped({shape_.begin() + 1, shape_.end()});
}

Tensor Tensor::slice(int64_t begin, int64_t end) const {
  if (begin < 0 || end < begin || end > dim(0)) {
    throw std::out_of_range(fmt::format("rows {} to {} of a tensor {}", begin, end, to_string(shape_)));
  }
  const size_t entry_bytes = dim(0) == 0 ? 0 : bytes().size() / dim(0);
  Shape shape = shape_;
  shape[0] = end - begin;
  return view(dtype_, std::move(shape), data_ + begin * entry_bytes, owner_);
}

Tensor Tensor::reshaped(Shape shape) const { return reinterpreted(dtype_, std::move(shape)); }

Tensor Tensor::reinterpreted(DType dtype, Shape shape) const {
  if (element_count(shape) * byte_width(dtype) != bytes().size()) {
    refuse("a tensor of {}{} cannot be read as {}{}", to_string(dtype_), to_string(shape_), to_string(dtype),
           to_string(shape));
  }
  const bool aligned = reinterpret_cast<uintptr_t>(data_) % byte_width(dtype) == 0;
  return aligned ? view(dtype, std::move(shape), data_, owner_)
                 : from_bytes(dtype, std::move(shape), bytes());
}

Tensor Tensor::clone() const { return present_ ? from_bytes(dtype_, shape_, bytes()) : Tensor(); }

Tensor Tensor::gather(std::span<const int64_t> indices) const {
  const size_t entry_bytes = dim(0) == 0 ? 0 : bytes().size() / dim(0);
  Shape shape = shape_;
  shape[0] = std::ssize(indices);
  Tensor result = uninitialized(dtype_, std::move(shape));
  for (size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] < 0 || indices[i] >= shape_[0]) throw std::out_of_range("gather: no such entry");
    std::memcpy(result.data_ + i * entry_bytes, data_ + indices[i] * entry_bytes, entry_bytes);
  }
  return result;
}

bool Tensor::operator==(const Tensor& other) const {
  if (present_ != other.present_ || dtype_ != other.dtype_ || shape_ != other.shape_) return false;
  return size_ == 0 || std::memcmp(data_, other.data_, bytes().size()) == 0;
}

void Tensor::check_width(size_t width) const {
  if (present_ && width != byte_width(dtype_)) {
    refuse("a tensor of {}{} was given where {}-byte elements are needed", to_string(dtype_),
           to_string(shape_), width);
  }
}

Tensor find_tensor(const TensorMap& tensors, std::string_view name) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? Tensor() : found->second;
}

const Tensor& require_tensor(const TensorMap& tensors, std::string_view name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) refuse("the tensor '{}' is missing", name);
  return found->second;
}

TensorTypes types_of(const TensorMap& tensors) {
  TensorTypes types;
  for (const auto& [name, tensor] : tensors) types[name] = {tensor.dtype(), tensor.shape()};
  return types;
}

double byte_size(const TensorTypes& types) {
  double bytes = 0;
  for (const auto& [name, type] : types)
    bytes += static_cast<double>(element_count(type.shape) * byte_width(type.dtype));
  return bytes;
}

std::string to_string(const TensorType& type) { return to_string(type.dtype) + to_string(type.shape); }

}  // namespace moecheck
