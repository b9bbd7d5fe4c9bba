// Keeps generated x away from the points at which a quantizer's last bit decides a code.
#include <algorithm>
#include <bit>
#include <cmath>

#include "cases/generate/dense.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {
namespace {

constexpr uint32_t kMarginUlps = 16;  // of fp32: at least 2^-20, relatively
constexpr int kMostUlpsMoved = 8;

// Tells whether a magnitude is near the middle between two codes of a format.
class TieTest {
 public:
  explicit TieTest(const Format& format)
      : even_below_(format.kind == FormatKind::Float ? std::ldexp(1.0F, format.min_exponent()) : 256),
        half_(1U << (22 - (format.kind == FormatKind::Float ? format.mantissa_bits : 8))) {}

  bool near_tie(float magnitude) const {
    // Where codes are evenly spaced, adding the end of that range gives them one exponent.
    const auto bits = std::bit_cast<uint32_t>(magnitude < even_below_ ? magnitude + even_below_ : magnitude);
    return ((bits - half_ + kMarginUlps) & (2 * half_ - 1)) <= 2 * kMarginUlps;
  }

 private:
  float even_below_;
  uint32_t half_;
};

float one_ulp_less(const Format& dtype, float value) {
  return value == 0 ? value : decode(dtype, encode(dtype, value) - 1);
}

// Lowers the group's largest magnitude while `is_bad` holds for it, and returns it.
template <typename Test>
float move_amax(std::span<float> group, const Format& dtype, const Test& is_bad) {
  float amax = largest_magnitude(group);
  for (int move = 0; move < kMostUlpsMoved && amax > 0 && is_bad(amax); ++move) {
    for (float& value : group) {
      if (std::fabs(value) == amax) value = one_ulp_less(dtype, value);
    }
    amax = largest_magnitude(group);
  }
  return amax;
}

// A value is scaled by one of the two `factors`.
void move_elements(std::span<float> group, const Scheme& scheme, std::array<float, 2> factors) {
  const TieTest test(*scheme.activations.element);
  const auto is_bad = [&](float value) {
    return test.near_tie(std::fabs(value) * factors[0]) || test.near_tie(std::fabs(value) * factors[1]);
  };
  for (float& value : group) {
    for (int move = 0; move < kMostUlpsMoved && is_bad(value); ++move)
      value = one_ulp_less(*scheme.dtype, value);
  }
}

void move_group(std::span<float> group, const Scheme& scheme, std::optional<float> static_scale) {
  const Quantization& quantization = scheme.activations;
  const float largest = max_value(*quantization.element);
  if (quantization.scale == &kE8m0) {
    // Dividing by a power of two is exact, so only the choice of the scale can tip.
    move_amax(group, *scheme.dtype,
              [&](float amax) { return amax / largest == round_to(kE8m0, amax / largest); });
  } else if (quantization.global_scale) {
    if (!static_scale) return;
    const TieTest test(*quantization.scale);
    const auto block_scale = [&](float amax) { return amax / largest / *static_scale; };
    const float amax =
        move_amax(group, *scheme.dtype, [&](float a) { return test.near_tie(block_scale(a)); });
    const uint32_t code = encode(*quantization.scale, block_scale(amax), Overflow::Saturate);
    if (code == 0) return;
    const float factor = 1 / (decode(*quantization.scale, code) * *static_scale);
    move_elements(group, scheme, {factor, factor});
  } else if (static_scale) {
    move_elements(group, scheme, {1 / *static_scale, 1 / *static_scale});
  } else if (const float amax = largest_magnitude(group); amax > 0x1p-100F) {
    // Libraries scale e4m3fnuz to 240 or to 224.
    move_elements(group, scheme,
                  {largest / amax, (quantization.element == &kE4m3Fnuz ? 224 : largest) / amax});
  }
}

}  // namespace

void move_off_ties(std::span<float> row, const Scheme& scheme, std::optional<float> static_scale) {
  const Quantization& quantization = scheme.activations;
  if (!quantization.scaled()) return;
  const int64_t cols = std::ssize(row);
  if (quantization.global_per_row) static_scale = static_scale_for(quantization, largest_magnitude(row));
  if (static_scale == 0.0F) return;
  const int64_t group = quantization.blocked() ? quantization.block_cols : cols;
  for (int64_t col = 0; col < cols; col += group) {
    move_group(row.subspan(col, std::min(group, cols - col)), scheme, static_scale);
  }
}

}  // namespace moecheck
