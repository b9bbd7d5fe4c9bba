// Whole tensors to and from plain numbers.
#pragma once

#include <span>
#include <vector>

#include "reference/core/tensor.h"
#include "reference/formats/format.h"

namespace moecheck {

// The values of a tensor of F32, BF16 or F16.
std::vector<float> to_floats(const Tensor& tensor);
// The values of a tensor of any integer type.
std::vector<int64_t> to_integers(const Tensor& tensor);
// The values of codes in `format`: two for each byte when it is packed.
std::vector<float> decode_all(const Format& format, const Tensor& codes);

// `values`, which have `shape`, rounded to nearest even. A packed format halves the last axis, rounding up.
Tensor encode_all(const Format& format, Shape shape, std::span<const float> values,
                  Overflow overflow = Overflow::InfinityOrNan);
inline Tensor f32_tensor(Shape shape, std::span<const float> values) {
  return Tensor::from_bytes(DType::F32, std::move(shape), std::as_bytes(values));
}

}  // namespace moecheck
