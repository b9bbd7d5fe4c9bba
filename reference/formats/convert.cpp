#include "reference/formats/convert.h"

#include <algorithm>
#include <stdexcept>

#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/formats/codec.h"

namespace moecheck {
namespace {

template <typename T>
std::vector<int64_t> widen(const Tensor& tensor) {
  const std::span<const T> values = tensor.values<T>();
  return {values.begin(), values.end()};
}

// Calls body(begin, count) on pieces large enough to be worth a thread.
template <typename Body>
void for_each_piece(int64_t total, const Body& body) {
  constexpr int64_t kPiece = int64_t{1} << 18;
  parallel_for(ceil_div(total, kPiece),
               [&](int64_t piece) { body(piece * kPiece, std::min(kPiece, total - piece * kPiece)); });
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
  if (codes && byte_width(codes.dtype()) != byte_width(format.storage)) {
    refuse("a tensor of {} was given where {} codes are needed", to_string(codes.dtype()), format.name);
  }
  std::vector<float> values(codes.size() * (format.packed() ? 2 : 1));
  for_each_piece(std::ssize(values), [&](int64_t begin, int64_t count) {
    decode_run(format, codes.bytes().data() + stored_bytes(format, begin),
               std::span(values).subspan(begin, count));
  });
  return values;
}

Tensor encode_all(const Format& format, Shape shape, std::span<const float> values, Overflow overflow) {
  if (element_count(shape) != std::ssize(values))
    throw std::logic_error("encode_all: wrong number of values");
  const int64_t columns = shape.empty() ? 1 : shape.back();
  if (format.packed() && !shape.empty()) shape.back() = ceil_div(columns, 2);
  Tensor codes = Tensor::uninitialized(format.storage, std::move(shape));
  std::byte* bytes = codes.mutable_bytes().data();
  if (format.packed() && columns % 2 != 0) {
    for (int64_t row = 0; row < std::ssize(values) / columns; ++row) {
      encode_run(format, values.subspan(row * columns, columns), bytes + row * stored_bytes(format, columns),
                 overflow);
    }
    return codes;
  }
  for_each_piece(std::ssize(values), [&](int64_t begin, int64_t count) {
    encode_run(format, values.subspan(begin, count), bytes + stored_bytes(format, begin), overflow);
  });
  return codes;
}

}  // namespace moecheck
