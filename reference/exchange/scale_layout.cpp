#include "reference/exchange/scale_layout.h"

#include <algorithm>

namespace moecheck {
namespace {

constexpr int64_t kGroupsPerWord = 4;

// Calls visit(index in the plain form, offset in bytes in the layout) for each scale.
template <typename Visit>
void for_each_scale(const TensorType& plain, ScaleLayout layout, const Visit& visit) {
  const int64_t groups = plain.shape.back();
  const int64_t rows = plain.shape.end()[-2];
  const int64_t per_word = layout == ScaleLayout::Packed ? kGroupsPerWord : 1;
  const int64_t word_bytes =
      layout == ScaleLayout::Packed ? kGroupsPerWord : static_cast<int64_t>(byte_width(plain.dtype));
  for (int64_t i = 0, count = element_count(plain.shape); i < count; ++i) {
    const int64_t word = i / groups / rows * ceil_div(groups, per_word) + i % groups / per_word;
    visit(i, (word * rows + i / groups % rows) * word_bytes + i % groups % per_word);
  }
}

bool keeps_exponents(DType plain, ScaleLayout layout) {
  return layout == ScaleLayout::Packed && plain == DType::F32;
}

}  // namespace

TensorType laid_out_type(TensorType plain, ScaleLayout layout) {
  if (layout == ScaleLayout::Rows) return plain;
  if (layout == ScaleLayout::Packed) {
    plain.dtype = DType::I32;
    plain.shape.back() = ceil_div(plain.shape.back(), kGroupsPerWord);
  }
  std::swap(plain.shape.back(), plain.shape.end()[-2]);
  return plain;
}

Tensor lay_out_scales(const Tensor& plain, ScaleLayout layout) {
  if (layout == ScaleLayout::Rows) return plain;
  const TensorType type{plain.dtype(), plain.shape()};
  const auto [dtype, shape] = laid_out_type(type, layout);
  Tensor laid_out(dtype, shape);
  const size_t width = byte_width(type.dtype);
  for_each_scale(type, layout, [&](int64_t index, int64_t offset) {
    if (keeps_exponents(type.dtype, layout)) {
      laid_out.mutable_bytes()[offset] =
          static_cast<std::byte>(plain.values<uint32_t>()[index] >> kF32.mantissa_bits & 0xFF);
    } else {
      std::ranges::copy(plain.bytes().subspan(index * width, width),
                        laid_out.mutable_bytes().begin() + offset);
    }
  });
  return laid_out;
}

Tensor plain_scales(const Tensor& laid_out, ScaleLayout layout, const TensorType& plain) {
  if (layout == ScaleLayout::Rows) return laid_out;
  Tensor scales(plain.dtype, plain.shape);
  const size_t width = byte_width(plain.dtype);
  for_each_scale(plain, layout, [&](int64_t index, int64_t offset) {
    if (keeps_exponents(plain.dtype, layout)) {
      scales.mutable_values<float>()[index] =
          decode(kE8m0, std::to_integer<uint32_t>(laid_out.bytes()[offset]));
    } else {
      std::ranges::copy(laid_out.bytes().subspan(offset, width),
                        scales.mutable_bytes().subspan(index * width).begin());
    }
  });
  return scales;
}

}  // namespace moecheck
