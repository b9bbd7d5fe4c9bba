// Seeded GEMM operands that are hard on fast paths.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "reference/formats/convert.h"
#include "reference/formats/matrix.h"

namespace moecheck::testing {

enum class Texture : uint8_t {
  Ordinary,
  Wide,
  SmallIntegers,
  Cancelling,
  Sparse,
  Tiny,
  SomeTiny,
  Carrying,
  AnyBits,
  Special
};
inline constexpr int kTextures = 10;

class OperandMaker {
 public:
  OperandMaker(uint64_t seed, Texture texture) : random_(seed), texture_(texture) {}

  // Under `Cancelling`, the second half of each row repeats the first: negated, if `negate`.
  Matrix make(const Quantization& quantization, int64_t rows, int64_t cols, bool negate = false) {
    Matrix matrix{quantization.element, rows, cols, codes(*quantization.element, rows, cols, negate)};
    if (quantization.blocked()) {
      matrix.scale_format = quantization.scale;
      matrix.block_rows = quantization.block_rows;
      matrix.block_cols = quantization.block_cols;
      const Shape shape{ceil_div(rows, matrix.block_rows), ceil_div(cols, matrix.block_cols)};
      matrix.block_scale = encode_all(*quantization.scale, shape, scales(element_count(shape)));
      if (quantization.zero_point) {
        matrix.zero = Tensor(DType::U8, shape);
        for (uint8_t& zero : matrix.zero.mutable_values<uint8_t>()) zero = below(16);
      }
    }
    if (quantization.global_scale || (quantization.scaled() && !quantization.blocked()))
      matrix.row_scale = scales(rows);
    return matrix;
  }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }
  float uniform() { return static_cast<float>(below(1 << 24) - (1 << 23)) * 0x1p-23F; }
  float special() { return std::array{INFINITY, -INFINITY, NAN, -0.0F}[below(4)]; }

  float value(const Format& format) {
    const float size = std::min(max_value(format), 128.0F);
    switch (texture_) {
      case Texture::Wide:
        return std::ldexp(uniform(), below(48) - 32) * size;
      case Texture::SmallIntegers:
        return std::ldexp(static_cast<float>(below(7) - 3), below(8) == 0 ? below(13) : 0);
      case Texture::Sparse:
        return below(24) == 0 ? std::ldexp(uniform(), -below(16)) * size : 0;
      case Texture::Tiny:
        return std::ldexp(uniform(), std::max(format.min_exponent(), -75 + below(50)) + below(3));
      case Texture::SomeTiny:
        return std::ldexp(uniform(), below(4) == 0 ? -below(140) : 0) * size;
      case Texture::Carrying:
        return 2 - std::ldexp(static_cast<float>(1 + below(2)), -format.mantissa_bits);
      case Texture::AnyBits:
        return decode(format, static_cast<uint32_t>(random_()) >> (32 - format.bits));
      case Texture::Special:
        if (below(400) == 0) return special();
        break;
      default:
        break;
    }
    return uniform() * uniform() * size;
  }

  Tensor codes(const Format& format, int64_t rows, int64_t cols, bool negate) {
    std::vector<float> values(rows * cols);
    for (int64_t i = 0; i < rows * cols; ++i) {
      const bool mirrored =
          texture_ == Texture::Cancelling && cols > 1 && i % cols >= cols / 2 && below(200) != 0;
      values[i] = mirrored ? values[i - cols / 2] * (negate ? -1.0F : 1.0F) : value(format);
    }
    return encode_all(format, {rows, cols}, values,
                      texture_ == Texture::Special ? Overflow::InfinityOrNan : Overflow::Saturate);
  }

  float scale() {
    if (texture_ == Texture::SmallIntegers || texture_ == Texture::Cancelling)
      return std::ldexp(1.0F, below(2));
    if (texture_ == Texture::Special && below(40) == 0) return special();
    if (texture_ == Texture::AnyBits) return std::ldexp(uniform(), below(270) - 140);
    if (texture_ == Texture::Tiny) return std::ldexp(uniform(), -below(70));
    return std::ldexp(1.5F + uniform() / 2, texture_ == Texture::Wide ? below(24) - 16 : below(4) - 4);
  }

  std::vector<float> scales(int64_t count) {
    std::vector<float> values(count);
    for (float& entry : values) entry = scale();
    return values;
  }

  std::mt19937_64 random_;
  Texture texture_;
};

}  // namespace moecheck::testing
