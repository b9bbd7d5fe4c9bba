#include "reference/formats/convert.h"

#include <cstring>
#include <stdexcept>

#include "reference/core/error.h"

namespace moecheck {
namespace {

template <typename T>
std::vector<int64_t> widen(const Tensor& tensor) {
  const std::span<const T> values = tensor.values<T>();
  return {values.begin(), values.end()};
}

}  // namespace

std::vector<float> to_floats(const Tensor& tensor) {
  return decode_all(float_format(tensor.dtype()), tensor);
}

std::vector<int64_t> to_integers(const Tensor& tensor) {
  switch (tensor.dtype()) {
    case DType::Bool:
    case DType::U8:
      return widen<uint8_t>(tensor);
    case DType::I8:
      return widen<int8_t>(tensor);
    case DType::U16:
      return widen<uint16_t>(tensor);
    case DType::I16:
      return widen<int16_t>(tensor);
    case DType::U32:
      return widen<uint32_t>(tensor);
    case DType::I32:
      return widen<int32_t>(tensor);
    case DType::U64:
    case DType::I64:
      return widen<int64_t>(tensor);
    default:
      refuse("a tensor of {} was given where integers are needed", to_string(tensor.dtype()));
  }
}

std::vector<float> decode_all(const Format& format, const Tensor& codes) {
  std::vector<float> values;
  if (format.bits == 32) {
    values.assign(codes.values<float>().begin(), codes.values<float>().end());
  } else if (format.bits == 16) {
    for (const uint16_t code : codes.values<uint16_t>()) values.push_back(decode(format, code));
  } else {
    for (const uint8_t byte : codes.values<uint8_t>()) {
      values.push_back(decode(format, format.packed() ? byte & 15 : byte));
      if (format.packed()) values.push_back(decode(format, byte >> 4));
    }
  }
  return values;
}

Tensor encode_all(const Format& format, Shape shape, std::span<const float> values, Overflow overflow) {
  if (element_count(shape) != std::ssize(values))
    throw std::logic_error("encode_all: wrong number of values");
  const int64_t columns = shape.empty() ? 1 : shape.back();
  if (format.packed()) shape.back() = ceil_div(columns, 2);
  Tensor codes(format.storage, shape);
  std::byte* bytes = codes.mutable_bytes().data();
  const size_t width = byte_width(format.storage);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const uint32_t code = encode(format, values[i], overflow);
    if (format.packed()) {
      const int64_t column = i % columns;
      bytes[i / columns * shape.back() + column / 2] |= static_cast<std::byte>(code << (column % 2 * 4));
    } else {
      std::memcpy(bytes + i * width, &code, width);
    }
  }
  return codes;
}

}  // namespace moecheck
