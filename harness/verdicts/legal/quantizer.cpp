#include "harness/verdicts/legal/quantizer.h"

#include <fmt/core.h>

#include <cmath>

#include "harness/verdicts/interval.h"
#include "reference/core/names.h"
#include "reference/quantize/group_quantizer.h"
#include "reference/quantize/quantizer.h"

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

bool has_fields(const std::string& variant) { return variant.find('=') != std::string::npos; }

QuantizerFields without_divisions(QuantizerFields fields) {
  if (fields.formula != ScaleFormula::Given && fields.formula != ScaleFormula::Binade)
    fields.formula = ScaleFormula::Divide;
  fields.apply = ApplyScale::Divide;
  fields.scale = fields.multiplier = nullptr;
  return fields;
}

// Whether its scales and quotients are within the few ulps that every verdict allows those of `shipped`.
bool only_divides_otherwise(const QuantizerUse& use, const std::string& variant, const std::string& shipped) {
  constexpr int kBinades = 60;
  constexpr int kSteps = 7;
  if (without_divisions(parse_quantizer(variant, use.target)) !=
      without_divisions(parse_quantizer(shipped, use.target)))
    return false;
  for (int binade = -kBinades; binade < kBinades; ++binade) {
    const float top = std::ldexp(1.9F, binade);
    const std::optional<float> given = use.has_static_scale ? std::optional(top / 256) : std::nullopt;
    const GroupQuantizer own(use.target, variant, given, top);
    const GroupQuantizer usual(use.target, shipped, given, top);
    for (int step = 0; step < kSteps; ++step) {
      const float amax = std::ldexp(1 + static_cast<float>(step) / kSteps, binade);
      const GroupScale scale = own.scale_for(amax);
      const GroupScale other = usual.scale_for(amax);
      const auto gain = [](const GroupScale& of) {
        return of.divides ? double{of.value} / of.operand : double{of.value} * of.operand;
      };
      if (!(std::fabs(scale.value / other.value - 1) <= kFewUlps &&
            std::fabs(gain(scale) / gain(other) - 1) <= kFewUlps))
        return false;
    }
  }
  return true;
}

}  // namespace

bool is_own_quantizer(const QuantizerUse& use, const std::string& variant) {
  if (!has_fields(variant)) return false;
  // A last bit can move a power of two by a whole step.
  if (parse_quantizer(variant, use.target).pow2 != PowerOfTwo::None) return true;
  return std::ranges::none_of(
      legal_quantizers(use.target, use.has_static_scale),
      [&](const std::string& shipped) { return only_divides_otherwise(use, variant, shipped); });
}

std::optional<std::string> quantizer_objection(const QuantizerUse& use, const std::string& variant) {
  const QuantizerFields fields = parse_quantizer(variant, use.target);
  if (fields.rounding != Rounding::NearestEven && fields.rounding != Rounding::NearestAway)
    return "does not round to the nearest code";
  if (fields.group != 0 && use.target.block_cols % fields.group != 0)
    return fmt::format("has groups of {}, which are not parts of the scheme's groups of {}", fields.group,
                       use.target.block_cols);
  if (!has_fields(variant)) {
    if (find_by_name(quantizer_variants(), variant, "quantizer").legal) return std::nullopt;
    return "is not one that a kernel ships for activations; give a vendor's own as fields";
  }
  if (fields.formula == ScaleFormula::Given || (use.has_static_scale && use.target.per_tensor()))
    return given_scale_objection(use.target, fields.qmax);
  return computed_scale_objection(use.target, variant);
}

}  // namespace moecheck
