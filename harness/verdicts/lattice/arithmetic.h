// Arithmetic that proves, as it goes, that no legal kernel can round.
#pragma once

#include <functional>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "reference/formats/matrix.h"

namespace moecheck {

// A value that the layer's dtype holds. A legal kernel's is within `noise` of it, which comes from inexact
// scales such as amax/448 and from functions that have not quite saturated, and is too small to change a
// rounding.
struct Certain {
  float value = 0;
  float noise = 0;

  static constexpr Certain unknown() { return {0, std::numeric_limits<float>::infinity()}; }
  bool known() const { return noise < std::numeric_limits<float>::infinity(); }
  bool is_zero() const { return value == 0 && noise == 0; }
};

// The nearest value of `dtype`; unknown if that is not much nearer than any other.
Certain snap(const Format& dtype, double value, double noise);
Certain product(const Format& dtype, Certain a, Certain b);

// What the narrowest legal accumulator holds.
struct Accumulator {
  const Format* range = &kF32;
  int bits = 0;
};

// A sum of terms that are all multiples of `granule`. If the positive terms fit an accumulator and so do the
// negative ones, every partial sum does, in any order.
struct Tally {
  float positive = 0;
  float negative = 0;
  float granule = std::numeric_limits<float>::infinity();
  float noise = 0;

  void add(double term, double term_noise);
  void add(const Tally& other);
  Tally times(Certain factor) const;
  float mass() const { return positive + negative; }
  bool fits(const Accumulator& accumulator) const;
  Certain total(const Accumulator& accumulator) const;
};

// [rows of a, rows of b]: the sums of a · bᵀ. `dtype` is what a kernel may dequantize `b` to.
std::vector<Tally> tally_products(std::span<const Certain> a, const Matrix& b, const Format& dtype,
                                  const Accumulator& accumulator);
// The values of a matrix, which are unknown unless all its scales are powers of two.
std::vector<Certain> certain_values(const Matrix& matrix, const Format& dtype);

// One place where a kernel quantizes, by any of `variants`.
class QuantizationStep {
 public:
  QuantizationStep(const Quantization& quantization, std::vector<std::string> variants,
                   std::optional<float> static_scale);

  // Values that some variant would change become unknown.
  void apply(std::span<Certain> rows, int64_t cols);
  // A dynamic per-tensor scale covers the rows of every call. Whether apply() has then told the truth.
  bool holds() const;
  bool spans_calls() const {
    return quantization_.takes_static_scale() && !static_scale_ && !variants_.empty();
  }

 private:
  Quantization quantization_;
  std::vector<std::string> variants_;
  std::optional<float> static_scale_;
  std::vector<float> largest_;  // of each call; infinite if it is unknown
};

}  // namespace moecheck
