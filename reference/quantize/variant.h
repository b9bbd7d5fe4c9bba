// Quantizer variants as data. docs/profiles.md describes each field; its symbols are used here: a is a
// group's largest magnitude, M the largest code, s the scale and G the global scale.
#pragma once

#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "reference/formats/scheme.h"

namespace moecheck {

class Expression;

enum class ScaleFormula : uint8_t {
  Divide,       // a / M
  Multiply,     // a * (1/M)
  Inverse,      // 1 / ((1/a) * M)
  Binade,       // a / 2^k, where 2^k is the largest power of two in the element format
  GlobalFirst,  // a * (G * (1/M)); the others multiply by G last
  Given,        // only a static scale will do
};
enum class PowerOfTwo : uint8_t {
  None,
  Down,
  Up,
  Nearest,  // up from a significand of 1.5
  Even,     // down, after rounding to the element format's precision
};
enum class ApplyScale : uint8_t {
  Divide,      // x / s
  Reciprocal,  // x * (1/s)
  Ratio,       // x * (M / a)
  Inverse,     // x * ((1/a) * M)
};
enum class ZeroScale : uint8_t {
  Infinite,  // its reciprocal is
  One,       // it becomes 1
  Zero,      // its reciprocal is taken as 0
  Largest,   // reciprocals are capped at the largest fp32
};
enum class NanRule : uint8_t { Keep, Max, Min };
enum class NegativeZero : uint8_t { Keep, Drop, DropInZeroGroup };

// What a variant does. Outside its formulas, every operation is one IEEE fp32 operation.
struct QuantizerFields {
  float qmax = 0;  // 0: the element format's largest value
  float amax_floor = 0;
  float amax_cap = std::numeric_limits<float>::infinity();
  ScaleFormula formula = ScaleFormula::Divide;
  float scale_floor = 0;
  float scale_floor_divisor = 0;  // if not 0, another floor: 1 / (this * M)
  PowerOfTwo pow2 = PowerOfTwo::None;
  ZeroScale zero_scale = ZeroScale::Infinite;
  ApplyScale apply = ApplyScale::Divide;
  const Format* product = &kF32;  // the scaled value is rounded to this first
  Rounding rounding = Rounding::NearestEven;
  NanRule nan = NanRule::Keep;
  NegativeZero negative_zero = NegativeZero::Keep;
  bool flush = false;       // subnormal inputs and scales are zeros
  bool asymmetric = false;  // INT4: a zero point for each group

  // These replace `formula` and `apply`. The first gives s from a, M and G. The second gives the factor on x,
  // from those and s.
  const Expression* scale = nullptr;
  const Expression* multiplier = nullptr;
  int64_t group = 0;  // values under one scale; 0: as the scheme has it

  bool operator==(const QuantizerFields&) const = default;
};

// What a variant was written for. It can make any Quantization with the same element and scale formats.
enum class QuantizerFamily : uint8_t {
  Fp8Static,
  Fp8Tensor,
  Fp8Row,
  Fp8Group,
  Fp8Block,
  Mx,
  Nvfp4,
  Int8,
  Int4
};
std::string to_string(QuantizerFamily family);
QuantizerFamily quantizer_family(const Quantization& quantization, bool has_static_scale);

struct QuantizerVariant {
  std::string_view name;
  QuantizerFamily family;
  bool legal;  // a kernel ships it for activations
  QuantizerFields fields;
  std::string_view source;
  float fnuz_qmax = 0;  // M for e4m3fnuz, where that is not 240
};

// In each family, the default for activations comes first.
std::span<const QuantizerVariant> quantizer_variants();

// The fields of "NAME", "NAME/field=value/..." or "field=value/...", with qmax filled in. Refuses what cannot
// make `quantization`, which is scaled.
QuantizerFields parse_quantizer(std::string_view text, const Quantization& quantization);
// Refuses text that is no variant for any Quantization. It accepts "none".
QuantizerFields check_quantizer_text(std::string_view text);

// `quantization` in the groups that these fields ask for.
Quantization regrouped(Quantization quantization, const QuantizerFields& fields);

}  // namespace moecheck
