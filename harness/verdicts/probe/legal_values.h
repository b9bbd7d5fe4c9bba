// The few values that legal kernels can hold at one point, each blurred by a few fp32 ulps.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "harness/verdicts/interval.h"

namespace moecheck {

struct ValueRange {
  float low = 0;
  float high = 0;

  bool operator==(const ValueRange&) const = default;
  float largest() const { return std::max(-low, high); }
  float smallest() const { return std::max({low, -high, 0.0F}); }
  ValueRange widened(float by) const { return {low - by, high + by}; }
  ValueRange or_everything() const {
    return std::isfinite(low) && std::isfinite(high) ? *this : ValueRange{-kUnbounded, kUnbounded};
  }
  ValueRange blurred() const { return widened(kFewUlps * largest()); }
};

inline ValueRange operator*(ValueRange a, ValueRange b) {
  if (!std::isfinite(a.largest()) || !std::isfinite(b.largest())) return {-kUnbounded, kUnbounded};
  const auto [low, high] = std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
  return {low, high};
}

// Disjoint ranges, ascending. When there are too many the nearest two are joined, so a set only ever grows.
class LegalValues {
 public:
  LegalValues() = default;
  explicit LegalValues(float value) : LegalValues(ValueRange{value, value}) {}
  explicit LegalValues(ValueRange range) : ranges_{range.or_everything()}, count_(1) {}

  std::span<const ValueRange> ranges() const { return std::span(ranges_).first(count_); }
  ValueRange hull() const { return {ranges().front().low, ranges().back().high}; }
  bool operator==(const LegalValues& other) const { return std::ranges::equal(ranges(), other.ranges()); }
  // Most of a probe's values are exactly zero.
  bool is_zero() const { return count_ == 1 && ranges_[0] == ValueRange{}; }
  bool finite() const { return std::isfinite(hull().low) && std::isfinite(hull().high); }
  // The member that is nearest to `value`, which is `value` itself if that is legal.
  float nearest(float value) const;

  // A range that is not finite makes every value legal.
  void add(ValueRange range);
  void add(const LegalValues& other);

  // `function` gives a ValueRange or LegalValues for each range, or for each pair with one of `other`.
  LegalValues map(const auto& function) const {
    LegalValues result(function(ranges().front()));
    for (const ValueRange range : ranges().subspan(1)) result.add(function(range));
    return result;
  }
  LegalValues map(const LegalValues& other, const auto& function) const {
    return map(
        [&](ValueRange own) { return other.map([&](ValueRange theirs) { return function(own, theirs); }); });
  }

  LegalValues rounded(const Grid& dtype) const;
  // Rounded or not. Some matrix units also flush the dtype's subnormals.
  LegalValues maybe_rounded(const Grid& dtype) const;

 private:
  static constexpr size_t kMostRanges = 8;

  std::array<ValueRange, kMostRanges + 1> ranges_;
  uint8_t count_ = 0;
};

// Each is one fp32 operation, or a few.
LegalValues operator*(const LegalValues& a, const LegalValues& b);
LegalValues operator+(const LegalValues& a, const LegalValues& b);

}  // namespace moecheck
