#include "reference/quantize/variant.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <stdexcept>

#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/functions/expression.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

constexpr EnumNames<QuantizerFamily, 9> kFamilyNames{
    "quantizer family",
    {"FP8 static", "FP8 per tensor", "FP8 per row", "FP8 per group", "FP8 per block", "MX", "NVFP4", "INT8",
     "INT4"}};
constexpr EnumNames<ScaleFormula, 6> kFormulaNames{
    "scale formula", {"divide", "multiply", "inverse", "binade", "global_first", "given"}};
constexpr EnumNames<PowerOfTwo, 5> kPow2Names{"pow2 rule", {"none", "down", "up", "nearest", "even"}};
constexpr EnumNames<ZeroScale, 4> kZeroScaleNames{"zero_scale rule", {"infinite", "one", "zero", "largest"}};
constexpr EnumNames<ApplyScale, 4> kApplyNames{"apply rule", {"divide", "reciprocal", "ratio", "inverse"}};
constexpr EnumNames<Rounding, 4> kRoundingNames{"rounding", {"even", "away", "truncate", "up"}};
constexpr EnumNames<NanRule, 3> kNanNames{"nan rule", {"keep", "max", "min"}};
constexpr EnumNames<NegativeZero, 3> kNegativeZeroNames{"negative_zero rule",
                                                        {"keep", "drop", "drop_in_zero_group"}};
constexpr EnumNames<bool, 2> kFlagNames{"flag", {"false", "true"}};

template <float QuantizerFields::* Member>
void set_number(QuantizerFields& fields, std::string_view text) {
  float value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value) || value < 0) {
    refuse("a quantizer's field needs a finite number of at least 0, not '{}'", text);
  }
  fields.*Member = value;
}

template <auto Member, const auto& Names>
void set_choice(QuantizerFields& fields, std::string_view text) {
  fields.*Member = Names.parse(text);
}

void set_product(QuantizerFields& fields, std::string_view text) {
  fields.product = &find_format(text);
  if (fields.product->bits < 16) refuse("a quantizer's product must be f32, bf16 or fp16, not {}", text);
}

void set_scale(QuantizerFields& fields, std::string_view text) {
  const bool named = text.find_first_of("(*/") == std::string_view::npos;
  fields.formula = named ? kFormulaNames.parse(text) : ScaleFormula::Divide;
  fields.scale = named ? nullptr : &Expression::parse(text, "a,M,G");
}

void set_apply(QuantizerFields& fields, std::string_view text) {
  fields.apply = kApplyNames.parse(text);
  fields.multiplier = nullptr;
}

void set_multiplier(QuantizerFields& fields, std::string_view text) {
  fields.apply = ApplyScale::Reciprocal;
  fields.multiplier = &Expression::parse(text, "a,M,G,s");
}

void set_group(QuantizerFields& fields, std::string_view text) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), fields.group);
  if (error != std::errc() || end != text.data() + text.size() || fields.group < 16 || fields.group > 4096 ||
      fields.group % 16 != 0)
    refuse("a quantizer's group must be a multiple of 16 up to 4096, not '{}'", text);
}

struct Field {
  std::string_view name;
  void (*set)(QuantizerFields&, std::string_view);
};
constexpr auto kFields = std::to_array<Field>({
    {"qmax", set_number<&QuantizerFields::qmax>},
    {"amax_floor", set_number<&QuantizerFields::amax_floor>},
    {"amax_cap", set_number<&QuantizerFields::amax_cap>},
    {"scale", set_scale},
    {"scale_floor", set_number<&QuantizerFields::scale_floor>},
    {"scale_floor_divisor", set_number<&QuantizerFields::scale_floor_divisor>},
    {"pow2", set_choice<&QuantizerFields::pow2, kPow2Names>},
    {"zero_scale", set_choice<&QuantizerFields::zero_scale, kZeroScaleNames>},
    {"apply", set_apply},
    {"multiplier", set_multiplier},
    {"group", set_group},
    {"product", set_product},
    {"round", set_choice<&QuantizerFields::rounding, kRoundingNames>},
    {"nan", set_choice<&QuantizerFields::nan, kNanNames>},
    {"negative_zero", set_choice<&QuantizerFields::negative_zero, kNegativeZeroNames>},
    {"flush", set_choice<&QuantizerFields::flush, kFlagNames>},
    {"asymmetric", set_choice<&QuantizerFields::asymmetric, kFlagNames>},
});

struct ParsedText {
  const QuantizerVariant* base = nullptr;
  QuantizerFields fields;
};

// A slash in a formula divides, and ends no field.
std::vector<std::string> split_fields(std::string_view text) {
  std::vector<std::string> items;
  for (const std::string& piece : split_list(text, '/')) {
    const bool in_formula = !items.empty() && piece.find('=') == std::string::npos &&
                            (items.back().starts_with("scale=") || items.back().starts_with("multiplier="));
    if (in_formula) {
      items.back() += "/" + piece;
    } else {
      items.push_back(piece);
    }
  }
  return items;
}

ParsedText parse_text(std::string_view text) {
  const std::vector<std::string> items = split_fields(text);
  if (items.empty()) refuse("a quantizer needs a name or fields; `moecheck list quantizers` shows the names");
  ParsedText parsed;
  for (const std::string& item : items) {
    const size_t equals = item.find('=');
    if (equals != std::string::npos) {
      find_by_name(kFields, item.substr(0, equals), "quantizer field")
          .set(parsed.fields, item.substr(equals + 1));
    } else if (&item == &items.front()) {
      const std::span<const QuantizerVariant> variants = quantizer_variants();
      parsed.base = &find_by_name(variants, item, "quantizer");
      parsed.fields = parsed.base->fields;
    } else {
      refuse("'{}' in the quantizer '{}' must have the form field=value", item, text);
    }
  }
  return parsed;
}

bool same_formats(QuantizerFamily a, QuantizerFamily b) {
  return a == b || (a <= QuantizerFamily::Fp8Block && b <= QuantizerFamily::Fp8Block);
}

std::vector<std::string> names_for(QuantizerFamily family) {
  std::vector<std::string> names;
  for (const QuantizerVariant& variant : quantizer_variants()) {
    if (variant.family == family) names.emplace_back(variant.name);
  }
  return names;
}

void check_fields(const QuantizerFields& fields, std::string_view text, const Quantization& quantization) {
  const auto require = [text](bool holds, std::string_view rule) {
    if (!holds) refuse("the quantizer '{}' does not fit this scheme: {}", text, rule);
  };
  const Format& element = *quantization.element;
  require(fields.qmax <= max_value(element), "qmax is above the element format's largest value");
  require(fields.amax_cap > 0, "amax_cap must be above 0");
  require(quantization.scale != &kE8m0 || fields.pow2 != PowerOfTwo::None, "e8m0 scales need a pow2 rule");
  require(quantization.zero_point || !fields.asymmetric, "only INT4 has zero points");
  const QuantizerFields int4{
      .qmax = max_value(kUint4), .amax_floor = fields.amax_floor, .asymmetric = fields.asymmetric};
  require(!quantization.zero_point || fields == int4, "INT4 takes only asymmetric and amax_floor");
  require(quantization.global_scale || fields.formula != ScaleFormula::GlobalFirst,
          "only NVFP4 has a global scale");
  require(quantization.per_tensor() || fields.formula != ScaleFormula::Given,
          "only a per-tensor scale can be given");
  require(fields.group == 0 || quantization.blocked(), "only scales along a row have a group");
  const bool from_amax = fields.apply == ApplyScale::Ratio || fields.apply == ApplyScale::Inverse;
  require(!from_amax || (quantization.scale == &kF32 && fields.pow2 == PowerOfTwo::None),
          "a scale that is rounded needs apply=divide or apply=reciprocal");
}

}  // namespace

std::string to_string(QuantizerFamily family) { return kFamilyNames.name(family); }

QuantizerFamily quantizer_family(const Quantization& quantization, bool has_static_scale) {
  if (!quantization.scaled()) throw std::logic_error("an unscaled Quantization has no quantizer");
  if (quantization.zero_point) return QuantizerFamily::Int4;
  if (quantization.global_scale) return QuantizerFamily::Nvfp4;
  if (quantization.scale == &kE8m0) return QuantizerFamily::Mx;
  if (quantization.element->kind == FormatKind::Integer) return QuantizerFamily::Int8;
  if (quantization.per_tensor())
    return has_static_scale ? QuantizerFamily::Fp8Static : QuantizerFamily::Fp8Tensor;
  if (!quantization.blocked()) return QuantizerFamily::Fp8Row;
  return quantization.block_rows == 1 ? QuantizerFamily::Fp8Group : QuantizerFamily::Fp8Block;
}

QuantizerFields parse_quantizer(std::string_view text, const Quantization& quantization) {
  const QuantizerFamily family = quantizer_family(quantization, false);
  auto [base, fields] = same_name(text, "none") ? ParsedText() : parse_text(text);
  if (same_name(text, "none") || (base != nullptr && !same_formats(base->family, family))) {
    refuse("the quantizer '{}' cannot make {}; these can: {}", text, to_string(family),
           join(names_for(family), ", "));
  }
  if (fields.qmax == 0 && base != nullptr && quantization.element == &kE4m3Fnuz)
    fields.qmax = base->fnuz_qmax;
  if (fields.qmax == 0) fields.qmax = max_value(*quantization.element);
  check_fields(fields, text, quantization);
  return fields;
}

QuantizerFields check_quantizer_text(std::string_view text) {
  return same_name(text, "none") ? QuantizerFields() : parse_text(text).fields;
}

Quantization regrouped(Quantization quantization, const QuantizerFields& fields) {
  if (fields.group != 0) quantization.block_cols = fields.group;
  return quantization;
}

std::vector<std::string> legal_quantizers(const Quantization& quantization, bool has_static_scale) {
  if (!quantization.scaled()) return {"none"};
  const QuantizerFamily family = quantizer_family(quantization, has_static_scale);
  std::vector<std::string> names;
  std::vector<QuantizerFields> distinct;
  for (const QuantizerVariant& variant : quantizer_variants()) {
    // A quantizer of weight blocks that is also shipped for activations takes a group as a block of one row.
    const bool fits = variant.family == family ||
                      (family == QuantizerFamily::Fp8Group && variant.family == QuantizerFamily::Fp8Block);
    if (!fits || !variant.legal) continue;
    const QuantizerFields fields = parse_quantizer(variant.name, quantization);
    if (std::ranges::find(distinct, fields) != distinct.end()) continue;
    distinct.push_back(fields);
    names.emplace_back(variant.name);
  }
  return names;
}

std::string default_activation_quantizer(const Quantization& quantization, bool has_static_scale) {
  return quantization.scaled() ? names_for(quantizer_family(quantization, has_static_scale)).front() : "none";
}

std::string default_weight_quantizer(const Quantization& quantization) {
  if (!quantization.scaled()) return "none";
  switch (quantizer_family(quantization, false)) {
    case QuantizerFamily::Fp8Row:
      return "aiter_ref_token";
    case QuantizerFamily::Mx:
      return quantization.element == &kE2m1 ? "even" : "rceil";
    case QuantizerFamily::Nvfp4:
      return "ref";
    case QuantizerFamily::Int8:
      return "kunlun_weight";
    default:
      return default_activation_quantizer(quantization, false);
  }
}

}  // namespace moecheck
