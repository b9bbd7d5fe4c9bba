#include "harness/identify/weight_draft.h"

#include <algorithm>
#include <cmath>

#include "reference/formats/convert.h"

namespace moecheck {
namespace {

constexpr float kZeroPoint = 8;

bool has_few_binades(const Format& format) { return format.bits == 4 || format.kind == FormatKind::Integer; }

Tensor filled_tensor(const TensorType& type, const Format& format, float value) {
  return encode_all(format, type.shape, std::vector<float>(element_count(type.shape), value));
}

}  // namespace

int useful_binades(const Format& format) {
  if (format.bits == 4) return 3;
  return format.kind == FormatKind::Integer ? 6 : 11;
}

float spread_value(const Random& random, int64_t index, int binades) {
  const uint64_t draw = random.bits(index);
  const auto exponent = static_cast<uint32_t>(126 - (draw >> 32) % binades);
  return std::bit_cast<float>((static_cast<uint32_t>(draw) & 0x807FFFFFU) | exponent << 23);
}

float power_of_two_above(float value) { return std::ldexp(1.0F, std::ilogb(value) + 1); }

WeightDraft::WeightDraft(const Quantization& quantization, int64_t rows, int64_t cols)
    : quantization_(quantization),
      rows_(rows),
      cols_(cols),
      block_rows_(quantization.per_tensor() ? rows : quantization.block_rows),
      block_cols_(quantization.blocked() ? quantization.block_cols : cols),
      blocks_(ceil_div(cols, block_cols_)),
      codes_(rows * cols),
      scales_(ceil_div(rows, block_rows_) * blocks_, 1),
      bias_(rows) {}

float WeightDraft::largest_code() const {
  if (!quantization_.scaled()) return 1;
  return quantization_.zero_point ? kZeroPoint - 1 : max_value(*quantization_.element);
}

void WeightDraft::multiply(float factor) {
  if (quantization_.global_scale) {
    global_scale_ *= factor;
    return;
  }
  for (float& value : quantization_.scaled() ? scales_ : codes_) value *= factor;
}

void WeightDraft::negate() {
  for (float& value : codes_) value = -value;
  for (float& value : bias_) value = -value;
}

void WeightDraft::fill_dense(const Random& random) {
  const float largest = largest_code();
  const float deviation = largest / 3;
  for (int64_t i = 0; i < std::ssize(codes_); ++i)
    codes_[i] = std::clamp(random.heavy(i) * deviation, -largest, largest);
  // Sums of narrow codes have few bits unless their scales differ.
  const int binades = blocks_ > 2 && block_rows_ == 1 ? 6 : 1;
  for (int64_t i = 0; quantization_.scaled() && i < std::ssize(scales_); ++i)
    scales_[i] = 2 * std::fabs(spread_value(random.of("scales"), i, binades));
  for (int64_t row = 0; row < rows_; ++row) bias_[row] = random.of("bias").heavy(row) / 2;
  multiply(1 / (deviation * std::sqrt(static_cast<float>(cols_))));
}

void WeightDraft::select(int64_t row, int64_t col, float value) {
  std::fill_n(&code(row, 0), cols_, 0.0F);
  if (quantization_.scaled() && block_rows_ == 1) scale(row, col) = value / global_scale_;
  code(row, col) = value / (scale(row, col) * global_scale_);
}

void WeightDraft::spell(int64_t row, float value, int64_t skip) {
  const Format& digits = quantization_.zero_point ? kInt4 : *quantization_.element;
  const float largest = quantization_.scaled() ? largest_code() : max_value(digits);
  const float finest = quantization_.global_scale ? 0x1p-9F : 0x1p-16F;
  for (int64_t begin = 0; begin < cols_; begin += block_cols_) {
    const int64_t end = std::min(begin + block_cols_, cols_);
    float& unit = scale(row, begin);
    if (has_few_binades(digits) && value != 0) {
      const float reach = 0.75F * largest * static_cast<float>(end - begin);
      unit = std::max(power_of_two_above(std::fabs(value) / reach), finest);
    } else if (quantization_.scaled()) {
      unit = 0.125F;
    }
    for (int64_t col = begin; col < end && value != 0; ++col) {
      if (col % skip == 0) continue;
      const float wanted = value / unit;
      code(row, col) =
          std::fabs(wanted) >= largest ? std::copysign(largest, wanted) : round_to(digits, wanted);
      if (code(row, col) == 0) break;
      value -= code(row, col) * unit;
    }
  }
}

// One block of each row is at the top, so that all rows' rounding errors are alike in size.
void WeightDraft::draw_mirrored_scales(const Random& random) {
  const int binades = block_rows_ == 1 ? 16 : 2;
  const int64_t distinct = ceil_div(blocks_, 2);
  for (int64_t first = 0; first < std::ssize(scales_); first += blocks_) {
    const int64_t top = random.of("top").below(first, distinct);
    for (int64_t block = 0; block < distinct; ++block) {
      const float value = std::fabs(spread_value(random, first + block, block == top ? 1 : binades));
      scales_[first + block] = scales_[first + blocks_ - 1 - block] = value;
    }
  }
}

void WeightDraft::fill_cancelling(const Random& random, std::span<const float> input, float top, float level,
                                  const std::function<int64_t(int64_t)>& partner) {
  if (quantization_.scaled()) draw_mirrored_scales(random.of("scales"));
  const int64_t depth = std::ssize(input);  // later columns stay 0
  const int binades = useful_binades(*quantization_.element);
  const float largest = largest_code();
  for (int64_t row = 0; row < rows_; ++row) {
    const Random draws = random[row];
    for (int64_t col = 0; col < depth; ++col) {
      const int64_t later = partner(col);
      if (later <= col || later >= depth) continue;
      scale(row, later) = scale(row, col);
      const float value = spread_value(draws, col, binades);
      const float weight = std::fabs(input[col]) * scale(row, col);
      const float other = spread_value(draws, cols_ + col, binades);
      const bool left_over = std::max(std::fabs(value), std::fabs(other)) * weight < level;
      code(row, col) = value * largest;
      code(row, later) = (left_over ? other : -value) * largest;
    }
  }
  if (quantization_.global_scale) {
    constexpr float kTopOfScales = 256;
    for (float& value : scales_) value *= kTopOfScales;
    top /= kTopOfScales;
  }
  multiply(top / largest);
}

void WeightDraft::write(const std::string& name, const TensorTypes& types, TensorMap& tensors) const {
  std::vector<float> codes = codes_;
  if (quantization_.zero_point) {
    for (float& value : codes) value = std::nearbyint(value) + kZeroPoint;
  }
  tensors[name] = encode_all(*quantization_.element, {rows_, cols_}, codes, Overflow::Saturate);
  for (const auto& [key, type] : types) {
    if (key == name + "_scale" && !quantization_.per_tensor()) {
      tensors[key] = encode_all(*quantization_.scale, type.shape, scales_, Overflow::Saturate);
    } else if (key == name + "_scale" || key == name + "_scale2") {
      const float value = quantization_.per_tensor() ? scales_[0] : global_scale_;
      tensors[key] =
          filled_tensor({type.dtype, {element_count(type.shape)}}, kF32, value).reshaped(type.shape);
    } else if (key == name + "_zero") {
      tensors[key] = filled_tensor(type, kInt8, kZeroPoint).reinterpreted(DType::U8, type.shape);
    } else if (key == "b" + name.substr(1)) {
      tensors[key] = f32_tensor(type.shape, bias_);
    }
  }
}

}  // namespace moecheck
