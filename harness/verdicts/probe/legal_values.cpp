#include "harness/verdicts/probe/legal_values.h"

#include <algorithm>

namespace moecheck {

float LegalValues::nearest(float value) const {
  float best = ranges().front().low;
  for (const ValueRange range : ranges()) {
    const float member = std::clamp(value, range.low, range.high);
    if (std::fabs(member - value) < std::fabs(best - value)) best = member;
  }
  return best;
}

void LegalValues::add(ValueRange range) {
  range = range.or_everything();
  size_t first = 0;
  while (first < count_ && ranges_[first].high < range.low) ++first;
  if (first < count_ && ranges_[first].low <= range.low && range.high <= ranges_[first].high) return;
  size_t end = first;
  for (; end < count_ && ranges_[end].low <= range.high; ++end)
    range = {std::min(range.low, ranges_[end].low), std::max(range.high, ranges_[end].high)};
  const auto at = [&](size_t index) { return ranges_.begin() + static_cast<ptrdiff_t>(index); };
  if (end == first) {
    std::copy_backward(at(first), at(count_), at(count_ + 1));
  } else {
    std::copy(at(end), at(count_), at(first + 1));
  }
  ranges_[first] = range;
  count_ = static_cast<uint8_t>(count_ + 1 - (end - first));
  if (count_ <= kMostRanges) return;
  const auto gap_after = [&](size_t i) { return ranges_[i + 1].low - ranges_[i].high; };
  size_t narrowest = 0;
  for (size_t i = 1; i < kMostRanges; ++i) {
    if (gap_after(i) < gap_after(narrowest)) narrowest = i;
  }
  add(ValueRange{ranges_[narrowest].high, ranges_[narrowest + 1].low});
}

void LegalValues::add(const LegalValues& other) {
  for (const ValueRange range : other.ranges()) add(range);
}

LegalValues LegalValues::rounded(const Grid& dtype) const {
  return map([&](ValueRange range) { return ValueRange{dtype.round(range.low), dtype.round(range.high)}; });
}

LegalValues LegalValues::maybe_rounded(const Grid& dtype) const {
  if (is_zero()) return *this;
  LegalValues result = *this;
  for (const ValueRange range : ranges()) {
    const ValueRange rounded{dtype.round(range.low), dtype.round(range.high)};
    if (!(range.low <= rounded.low && rounded.high <= range.high)) result.add(rounded);
    if (range.smallest() < dtype.smallest_normal()) result.add(ValueRange{});
  }
  return result;
}

LegalValues operator*(const LegalValues& a, const LegalValues& b) {
  if (a.is_zero() && b.finite()) return a;
  return a.map(b, [](ValueRange left, ValueRange right) { return (left * right).blurred(); });
}

LegalValues operator+(const LegalValues& a, const LegalValues& b) {
  return a.map(b, [](ValueRange left, ValueRange right) {
    return ValueRange{left.low + right.low, left.high + right.high}.widened(
        kFewUlps * std::max(left.largest(), right.largest()));
  });
}

}  // namespace moecheck
