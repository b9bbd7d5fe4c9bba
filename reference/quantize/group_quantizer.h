// A quantizer's steps for one group of values, in plain scalar code. quantize() must agree with them.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "reference/formats/matrix.h"
#include "reference/quantize/variant.h"

namespace moecheck {

struct GroupScale {
  float stored = 1;  // the value of the scale that is written
  float value = 1;   // what a code is multiplied by: `stored`, times any global scale
  // A value x is scaled as x / operand or x * operand, and then `zero` is added: -0 changes nothing.
  float operand = 1;
  bool divides = false;
  float zero = -0.0F;
};

// The largest magnitude, skipping NaN as fmax does.
float largest_magnitude(std::span<const float> values);

// Quantizes groups of values, for any scaled Quantization without zero points.
class GroupQuantizer {
 public:
  // `tensor_amax` matters only to a per-tensor or global scale that is not static.
  GroupQuantizer(const Quantization& quantization, std::string_view variant,
                 std::optional<float> static_scale = {}, float tensor_amax = 0);

  // Returns this quantizer under the global scale G itself, which divides on dequantization.
  GroupQuantizer with_global_divisor(float divisor) const;
  // Returns this quantizer for another tensor, or for another row where each has its own global scale.
  GroupQuantizer with_tensor_amax(float amax) const;

  // The scale of a group whose largest magnitude is `amax`; it never falls as `amax` grows, once that is
  // above 0. A per-tensor Quantization ignores `amax`: its one group has the constructor's `tensor_amax`.
  GroupScale scale_for(float amax) const;
  uint32_t code(float x, const GroupScale& scale) const;
  // decode(code) * scale.value, as dequantize() gives it. It never falls as x grows.
  float round_trip(float x, const GroupScale& scale) const;

  const Quantization& quantization() const { return quantization_; }
  const QuantizerFields& fields() const { return fields_; }
  float global_scale() const { return global_scale_; }  // multiplies; 1 when there is none
  float lowest() const;                                 // scaled values are clamped to [lowest, qmax]

 private:
  void choose_global_scale();
  float unrounded_scale(float amax) const;
  float power_of_two_scale(float amax) const;
  GroupScale applied(float stored, float amax) const;

  Quantization quantization_;
  QuantizerFields fields_;
  std::optional<float> static_scale_;
  float tensor_amax_;
  float global_scale_ = 1;
  float global_divisor_ = 1;
  float largest_scale_ = 0;
  int top_binade_ = 0;
};

// quantize() with the quantizer already made.
Matrix quantize(const Tensor& values, const GroupQuantizer& quantizer);

}  // namespace moecheck
