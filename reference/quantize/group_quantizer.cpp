#include "reference/quantize/group_quantizer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "reference/core/error.h"
#include "reference/formats/vectorized.h"
#include "reference/functions/expression.h"

namespace moecheck {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kSmallestNormal = std::numeric_limits<float>::min();

float flushed(float value) { return std::fabs(value) < kSmallestNormal ? std::copysign(0.0F, value) : value; }

// What is added to an fp32's bits so that dropping its mantissa rounds it by `rule`.
int32_t exponent_carry(PowerOfTwo rule, const Format& element) {
  switch (rule) {
    case PowerOfTwo::Up:
      return (1 << 23) - 1;
    case PowerOfTwo::Nearest:
      return 1 << 22;
    case PowerOfTwo::Even:
      return 1 << (22 - element.mantissa_bits);
    default:
      return 0;
  }
}

}  // namespace

GroupQuantizer::GroupQuantizer(const Quantization& quantization, std::string_view variant,
                               std::optional<float> static_scale, float tensor_amax)
    : quantization_(quantization),
      fields_(parse_quantizer(variant, quantization)),
      static_scale_(static_scale),
      tensor_amax_(tensor_amax),
      largest_scale_(max_value(*quantization.scale)),
      top_binade_(std::ilogb(max_value(*quantization.element))) {
  quantization_ = regrouped(quantization, fields_);
  if (quantization.zero_point) throw std::logic_error("GroupQuantizer takes no zero points");
  if (static_scale && !quantization.takes_static_scale()) {
    refuse("a static scale fits only FP8 per tensor and NVFP4; leave it out for {}",
           to_string(quantizer_family(quantization, false)));
  }
  if (static_scale && !(*static_scale > 0 && std::isfinite(*static_scale))) {
    refuse("a static scale must be a finite number above 0, not {}", *static_scale);
  }
  if (fields_.formula == ScaleFormula::Given && !static_scale) {
    refuse("the quantizer '{}' needs a static scale; give x_scale and act_scale, or use vllm_tensor",
           variant);
  }
  if (quantization.global_scale) choose_global_scale();
}

void GroupQuantizer::choose_global_scale() {
  const float range = largest_scale_ * fields_.qmax;
  if (static_scale_) {
    global_scale_ = *static_scale_;
    global_divisor_ = 1 / *static_scale_;
  } else if (quantization_.global_per_row) {
    global_scale_ = tensor_amax_ * (1 / range);
    global_divisor_ = std::min(1 / global_scale_, kLargest);
  } else {
    global_divisor_ = tensor_amax_ > 0 ? std::min((1 / tensor_amax_) * range, kLargest) : 1;
    global_scale_ = 1 / global_divisor_;
  }
}

GroupQuantizer GroupQuantizer::with_global_divisor(float divisor) const {
  GroupQuantizer result = *this;
  result.global_divisor_ = divisor;
  result.global_scale_ = 1 / divisor;
  return result;
}

GroupQuantizer GroupQuantizer::with_tensor_amax(float amax) const {
  GroupQuantizer result = *this;
  result.tensor_amax_ = amax;
  if (quantization_.global_scale) result.choose_global_scale();
  return result;
}

float GroupQuantizer::lowest() const {
  return quantization_.element->kind == FormatKind::Integer ? -fields_.qmax - 1 : -fields_.qmax;
}

float GroupQuantizer::unrounded_scale(float amax) const {
  const float qmax = fields_.qmax;
  float scale = 0;
  switch (fields_.formula) {
    case ScaleFormula::Multiply:
      scale = global_divisor_ * (amax * (1 / qmax));
      break;
    case ScaleFormula::Inverse:
      scale = global_divisor_ * (1 / ((1 / amax) * qmax));
      break;
    case ScaleFormula::Binade:
      scale = global_divisor_ * (amax / static_cast<float>(1 << top_binade_));
      break;
    case ScaleFormula::GlobalFirst:
      scale = amax * (global_divisor_ * (1 / qmax));
      break;
    default:
      scale = global_divisor_ * (amax / qmax);
  }
  if (fields_.scale != nullptr) scale = (*fields_.scale)({amax, qmax, global_divisor_});
  if (fields_.flush) scale = flushed(scale);
  if (fields_.scale_floor_divisor != 0) scale = std::max(scale, 1 / (fields_.scale_floor_divisor * qmax));
  return std::max(scale, fields_.scale_floor);
}

float GroupQuantizer::power_of_two_scale(float amax) const {
  // Rules that read the exponent of `amax` itself never form the quotient, which could round when subnormal.
  const bool from_amax = fields_.formula == ScaleFormula::Binade && fields_.pow2 != PowerOfTwo::Up &&
                         fields_.scale_floor == 0 && fields_.scale_floor_divisor == 0 &&
                         !quantization_.global_scale;
  const int32_t bits =
      std::min(float_bits(from_amax ? amax : unrounded_scale(amax)) & kF32MagnitudeMask, kF32InfinityBits);
  const int32_t code =
      ((bits + exponent_carry(fields_.pow2, *quantization_.element)) >> 23) - (from_amax ? top_binade_ : 0);
  if (code <= 0) return 0x1p-127F;
  if (code < 255 || quantization_.scale != &kE8m0) return bits_float(code << 23);
  return fields_.nan == NanRule::Keep ? bits_float(kF32NanBits) : 0x1p127F;
}

GroupScale GroupQuantizer::applied(float stored, float amax) const {
  if (stored == 0 && fields_.zero_scale == ZeroScale::One) return {1, global_scale_, global_divisor_};
  GroupScale scale{stored, stored * global_scale_};
  float divisor = quantization_.global_scale ? stored * (1 / global_divisor_) : stored;
  if (fields_.flush) divisor = flushed(divisor);
  if (fields_.multiplier != nullptr) {
    scale.operand = (*fields_.multiplier)({amax, fields_.qmax, global_divisor_, stored});
  } else if (fields_.apply == ApplyScale::Ratio) {
    scale.operand = fields_.qmax / amax;
  } else if (fields_.apply == ApplyScale::Inverse) {
    scale.operand = (1 / amax) * fields_.qmax;
  } else {
    scale.divides = fields_.apply == ApplyScale::Divide && divisor != 0;
    scale.operand = scale.divides ? divisor : 1 / divisor;
  }
  if (fields_.zero_scale == ZeroScale::Largest && !scale.divides)
    scale.operand = std::min(scale.operand, kLargest);
  // NVFP4 kernels test the largest magnitude for 0, and FlashInfer's MX kernels the flushed scale.
  const bool multiplier_is_zero =
      fields_.zero_scale == ZeroScale::Zero || fields_.flush || (quantization_.global_scale && amax == 0);
  if (divisor == 0 && multiplier_is_zero) scale.operand = 0;
  if (fields_.negative_zero == NegativeZero::Drop ||
      (fields_.negative_zero == NegativeZero::DropInZeroGroup && amax == 0)) {
    scale.zero = 0;
  }
  return scale;
}

GroupScale GroupQuantizer::scale_for(float amax) const {
  if (quantization_.per_tensor()) {
    if (static_scale_) {
      const bool divides = fields_.apply == ApplyScale::Divide;
      const float scale = *static_scale_;
      const float multiplier = fields_.multiplier != nullptr
                                   ? (*fields_.multiplier)({scale * fields_.qmax, fields_.qmax, 1, scale})
                                   : 1 / scale;
      return {scale, scale, divides ? scale : multiplier, divides,
              fields_.negative_zero == NegativeZero::Drop ? 0.0F : -0.0F};
    }
    amax = tensor_amax_;
  }
  amax = std::max(std::min(fields_.flush ? flushed(amax) : amax, fields_.amax_cap), fields_.amax_floor);
  float scale = fields_.pow2 == PowerOfTwo::None ? unrounded_scale(amax) : power_of_two_scale(amax);
  if (quantization_.scale != &kF32 && quantization_.scale != &kE8m0) {
    scale = round_to(*quantization_.scale, std::min(scale, largest_scale_));
  }
  return applied(scale, amax);
}

uint32_t GroupQuantizer::code(float x, const GroupScale& scale) const {
  if (fields_.flush) x = flushed(x);
  float y = (scale.divides ? x / scale.operand : x * scale.operand) + scale.zero;
  if (fields_.product != &kF32) y = round_to(*fields_.product, y);
  if (std::isnan(y) && fields_.nan != NanRule::Keep)
    y = fields_.nan == NanRule::Max ? fields_.qmax : lowest();
  return encode(*quantization_.element, std::clamp(y, lowest(), fields_.qmax), Overflow::Saturate,
                fields_.rounding);
}

float GroupQuantizer::round_trip(float x, const GroupScale& scale) const {
  return decode(*quantization_.element, code(x, scale)) * scale.value;
}

}  // namespace moecheck
