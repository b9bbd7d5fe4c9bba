// The few values that legal kernels can hold at one point, each blurred by a few fp32 ulps.
#pragma once

#include <array>
#include <span>

#include "harness/verdicts/interval.h"

namespace moecheck {

struct ValueRange {
  float low = 0;
  float high = 0;

  float largest() const { return std::max(-low, high); }
  float smallest() const { return std::max({low, -high, 0.0F}); }
  ValueRange widened(float by) const { return {low - by, high + by}; }
  ValueRange blurred() const { return widened(kFewUlps * largest()); }
};

ValueRange operator*(ValueRange a, ValueRange b);

// Disjoint ranges, ascending. When there are too many the nearest two are joined, so a set only ever grows.
class LegalValues {
 public:
  LegalValues() = default;
  explicit LegalValues(float value) : LegalValues(ValueRange{value, value}) {}
  explicit LegalValues(ValueRange range) { add(range); }

  std::span<const ValueRange> ranges() const { return std::span(ranges_).first(count_); }
  ValueRange hull() const { return {ranges().front().low, ranges().back().high}; }
  bool finite() const { return std::isfinite(hull().low) && std::isfinite(hull().high); }
  // The member that is nearest to `value`, which is `value` itself if that is legal.
  float nearest(float value) const;

  // A range that is not finite makes every value legal.
  void add(ValueRange range);
  void add(const LegalValues& other);

  // `function` gives a ValueRange or LegalValues for each range, or for each pair with one of `other`.
  LegalValues map(const auto& function) const {
    LegalValues result;
    for (const ValueRange range : ranges()) result.add(function(range));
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
  static constexpr size_t kMostRanges = 12;

  std::array<ValueRange, kMostRanges + 1> ranges_;
  uint8_t count_ = 0;
};

// Each is one fp32 operation, or a few.
LegalValues operator*(const LegalValues& a, const LegalValues& b);
LegalValues operator+(const LegalValues& a, const LegalValues& b);

}  // namespace moecheck
