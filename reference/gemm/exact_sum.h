#pragma once

#include <array>
#include <cstdint>

namespace moecheck {

// The sum of up to 2^30 doubles, without rounding: a fixed-point number as wide as their whole range.
class ExactSum {
 public:
  void add(double value);
  // Adds x * y * z. No partial product may leave the normal range, as none of six floats can.
  void add_product(double x, double y, double z = 1);

  // Rounds the sum to nearest even. An exact zero is +0. Infinities and NaNs follow IEEE addition.
  float rounded() const;

 private:
  static constexpr int kDigitBits = 32;
  static constexpr int kDigits = 68;

  std::array<int64_t, kDigits> digits_{};  // signed, least first, with carries not yet passed on
  double special_ = 0;                     // the sum of the terms that are not finite
};

}  // namespace moecheck
