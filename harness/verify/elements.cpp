#include "harness/verify/elements.h"

#include <fmt/core.h>

#include <bit>
#include <cstring>

namespace moecheck {
namespace {

const Format* format_of(DType dtype, const Format* codes) {
  if (dtype == DType::F32 || dtype == DType::BF16 || dtype == DType::F16) return &float_format(dtype);
  const bool holds_codes = codes != nullptr && !codes->packed() &&
                           (dtype == DType::U8 || dtype == DType::U16) &&
                           byte_width(dtype) == byte_width(codes->storage);
  return holds_codes ? codes : nullptr;
}

}  // namespace

Elements::Elements(Tensor tensor, const Format* codes)
    : tensor_(std::move(tensor)), format_(format_of(tensor_.dtype(), codes)) {}

uint64_t Elements::bits(int64_t index) const {
  const size_t width = byte_width(tensor_.dtype());
  uint64_t pattern = 0;
  std::memcpy(&pattern, tensor_.bytes().data() + index * width, width);
  return pattern;
}

double Elements::value(int64_t index) const {
  const uint64_t pattern = bits(index);
  if (format_ != nullptr) return decode(*format_, pattern & ((uint64_t{1} << format_->bits) - 1));
  switch (tensor_.dtype()) {
    case DType::F64:
      return std::bit_cast<double>(pattern);
    case DType::I8:
      return static_cast<int8_t>(pattern);
    case DType::I16:
      return static_cast<int16_t>(pattern);
    case DType::I32:
      return static_cast<int32_t>(pattern);
    case DType::I64:
      return static_cast<double>(static_cast<int64_t>(pattern));
    default:
      return static_cast<double>(pattern);
  }
}

std::string Elements::describe(int64_t index) const {
  const int digits = format_ != nullptr ? 9 : 17;
  return fmt::format("0x{:0{}X} ({:.{}g})", bits(index), 2 * byte_width(tensor_.dtype()), value(index),
                     digits);
}

std::string Elements::position(int64_t index) const {
  Shape indices = tensor_.shape();
  for (int axis = tensor_.rank() - 1; axis >= 0; --axis) {
    indices[axis] = index % tensor_.dim(axis);
    index /= tensor_.dim(axis);
  }
  return to_string(indices);
}

}  // namespace moecheck
