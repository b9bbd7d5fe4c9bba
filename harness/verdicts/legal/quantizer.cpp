#include "harness/verdicts/legal/quantizer.h"

#include <fmt/core.h>

#include <cmath>

#include "reference/core/names.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {
namespace {

// The OCP rule for MX scales clips the most, and `ceil` wastes the most range.
constexpr float kMostOverRange = 4.0F / 3;
constexpr float kLeastOfRange = 0.25F;
// A scale and its reciprocal may each be a few roundings off.
constexpr float kMostScaleMismatch = 0x1p-20F;
// Shipped kernels stop following a group's size below 2^-9, and may be given a cap, such as 1200.
constexpr int kProbedBinades = 10;
constexpr int kStepsInBinade = 32;

std::optional<std::string> group_objection(const GroupQuantizer& quantizer, float amax) {
  const GroupScale scale = quantizer.scale_for(amax);
  const float scaled = amax / scale.value;
  const float share = scaled / max_value(*quantizer.quantization().element);
  if (!(share >= kLeastOfRange && share <= kMostOverRange))
    return fmt::format("scales a group's largest value, {}, to {:.2g} times the format's", amax, share);
  if (const float over = scaled / quantizer.fields().qmax; over > kMostOverRange)
    return fmt::format("scales a group's largest value, {}, to {:.2g} times its qmax", amax, over);
  const float gain = scale.divides ? scale.value / scale.operand : scale.value * scale.operand;
  if (!(std::fabs(gain - 1) <= kMostScaleMismatch))
    return fmt::format("stores {:.6g} times the scale that it applies to a group of size {}", gain, amax);
  return std::nullopt;
}

std::optional<std::string> computed_scale_objection(const Quantization& target, const std::string& variant) {
  // Under a global scale, a group's own scale depends on how far it is below the tensor's largest.
  const GroupQuantizer of_large_tensor(target, variant, {}, std::ldexp(1.0F, kProbedBinades));
  for (int binade = -kProbedBinades; binade < kProbedBinades; ++binade) {
    for (int step = 0; step < kStepsInBinade; ++step) {
      const float amax = std::ldexp(1 + static_cast<float>(step) / kStepsInBinade, binade);
      if (auto objection = group_objection(GroupQuantizer(target, variant, {}, amax), amax)) return objection;
      if (!target.global_scale || binade < 0) continue;
      if (auto objection = group_objection(of_large_tensor, amax)) return objection;
    }
  }
  return std::nullopt;
}

// Whoever chose the scale counted on the format's whole range.
std::optional<std::string> given_scale_objection(const Quantization& target, float qmax) {
  const float largest = max_value(*target.element);
  if (largest / qmax <= kMostOverRange) return std::nullopt;
  return fmt::format("clips at {} under a static scale, where the format reaches {}", qmax, largest);
}

}  // namespace

bool is_own_quantizer(const std::string& variant) { return variant.find('=') != std::string::npos; }

std::optional<std::string> quantizer_objection(const QuantizerUse& use, const std::string& variant) {
  const QuantizerFields fields = parse_quantizer(variant, use.target);
  if (fields.rounding != Rounding::NearestEven && fields.rounding != Rounding::NearestAway)
    return "does not round to the nearest code";
  if (!is_own_quantizer(variant)) {
    if (find_by_name(quantizer_variants(), variant, "quantizer").legal) return std::nullopt;
    return "is not one that a kernel ships for activations; give a vendor's own as fields";
  }
  if (fields.formula == ScaleFormula::Given || (use.has_static_scale && use.target.per_tensor()))
    return given_scale_objection(use.target, fields.qmax);
  return computed_scale_objection(use.target, variant);
}

}  // namespace moecheck
