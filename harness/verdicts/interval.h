// The range of values that legal kernels can hold at one point of a computation.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "reference/formats/format.h"
#include "reference/formats/vectorized.h"
#include "reference/layer/profile.h"

namespace moecheck {

// "A few fp32 ulps": how far a function, a quotient or a short chain of products may be off, relatively.
// It is four ulps, which is fitted with verdict_rates_test.
inline constexpr float kFewUlps = 0x1p-21F;
// What flushing an fp32 subnormal can lose.
inline constexpr float kUnderflow = std::numeric_limits<float>::min();
inline constexpr float kUnbounded = std::numeric_limits<float>::infinity();

// For a loop over intervals: with every call inlined, the compiler can vectorize it.
#define MOECHECK_INTERVAL_LOOP [[gnu::flatten]] MOECHECK_VECTORIZED

// std::min and std::max by value. Their references would turn into branches around loads.
template <typename T>
inline T lesser(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
inline T greater(T a, T b) {
  return a < b ? b : a;
}

inline bool is_power_of_two(float value) {
  return value > 0 && (float_bits(value) & (kF32SmallestNormalBits - 1)) == 0;
}

// `mid` is the reference's value, with the declared roundings only.
struct Interval {
  float low = 0;
  float mid = 0;
  float high = 0;

  static Interval point(float value) { return {value, value, value}; }
  float radius() const { return greater(high - mid, mid - low); }
  float largest() const { return greater(std::fabs(low), std::fabs(high)); }
  float smallest() const { return greater(greater(low, -high), 0.0F); }
  // Without a branch: x - x is NaN unless x is finite.
  bool finite() const { return (low - low) + (mid - mid) + (high - high) == 0; }
  bool contains(float value) const { return low <= value && value <= high; }

  void include(float value) {
    low = lesser(low, value);
    high = greater(high, value);
  }
  void include(const Interval& other) {
    include(other.low);
    include(other.high);
  }
  Interval widened(float by) const { return {low - by, mid, high + by}; }
  Interval with_fp32_error() const { return widened(kFewUlps * largest()); }
};

inline Interval operator+(const Interval& a, float b) { return {a.low + b, a.mid + b, a.high + b}; }

inline Interval operator*(const Interval& a, const Interval& b) {
  Interval ends = Interval::point(a.low * b.low);
  ends.include(a.low * b.high);
  ends.include(a.high * b.low);
  ends.include(a.high * b.high);
  // Both are evaluated first, so that a loop of these has no branch.
  const bool a_finite = a.finite();
  const bool b_finite = b.finite();
  const bool finite = a_finite && b_finite;
  return {finite ? ends.low : -kUnbounded, a.mid * b.mid, finite ? ends.high : kUnbounded};
}

// The end-wise maximum: what the larger of two values can be.
inline Interval larger_of(const Interval& a, const Interval& b) {
  return {greater(a.low, b.low), greater(a.mid, b.mid), greater(a.high, b.high)};
}

inline Interval magnitude_of(const Interval& a) { return {a.smallest(), std::fabs(a.mid), a.largest()}; }

// Whether a kernel rounds at some point.
enum class Rounds : uint8_t { Never, Maybe, Always };

inline Rounds rounds_at(const Profile& profile, RoundingPoint point) {
  if (profile.is_open(ProfileField::Round)) return Rounds::Maybe;
  return profile.rounds(point) ? Rounds::Always : Rounds::Never;
}

// Whether the sum over routes may be rounded to the dtype after each add.
inline bool may_add_in_dtype(const Profile& profile) {
  return profile.is_open(ProfileField::Combine) || profile.combine == Combine::BySlot ||
         profile.combine == Combine::ByExpert;
}

// The values of a format, for loops that cannot afford round_to().
class Grid {
 public:
  explicit Grid(const Format& format)
      : relative_half_step_(
            std::ldexp(1.0F, format.kind == FormatKind::Float ? -1 - format.mantissa_bits : -format.bits)),
        smallest_normal_(
            std::ldexp(1.0F, format.kind == FormatKind::Float ? format.min_exponent() : format.bits - 1)),
        largest_(max_value(format)) {}

  float largest() const { return largest_; }
  float smallest_normal() const { return smallest_normal_; }
  float relative_half_step() const { return relative_half_step_; }
  float half_step(float value) const {
    return greater(bits_float(float_bits(value) & kF32InfinityBits), smallest_normal_) * relative_half_step_;
  }

  // Rounds to nearest even, as if the exponent had no upper limit.
  float nearest(float value) const {
    const double aligner = half_step(value) * 0x3p52;
    return static_cast<float>((value + aligner) - aligner);
  }
  // Rounds to nearest even, and overflows to infinity.
  float round(float value) const {
    const float rounded = nearest(value);
    return std::fabs(rounded) <= largest_ ? rounded : value * kUnbounded;
  }

  Interval round(const Interval& values, Rounds rounds) const {
    const Interval all{round(values.low), round(values.mid), round(values.high)};
    if (rounds == Rounds::Always) return all;
    if (rounds == Rounds::Never) return values;
    return {lesser(values.low, all.low), values.mid, greater(values.high, all.high)};
  }

 private:
  float relative_half_step_;
  float smallest_normal_;
  float largest_;
};

}  // namespace moecheck
