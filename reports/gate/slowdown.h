// Whether one point got slower, and by how much. docs/gate.md gives the method and its measured error rates.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "reports/result.h"

namespace moecheck {

struct SlowdownRule {
  double threshold = 0.03;  // as a share of the earlier time
  // The standard deviation of a point's median from one process to the next, which no one run can show.
  double process_noise = 0.007;
};

struct TimeChange {
  enum class Kind : uint8_t {
    Same,    // within the threshold
    Slower,  // over the threshold, and significant
    Faster,  // likewise
    Unsure,  // slower by more than the threshold, but not significantly
    Refused,
  };

  Kind kind = Kind::Refused;
  double before_us = 0;  // medians that are interpolated between a coarse timer's ticks
  double after_us = 0;
  std::string refusal;  // why the two cannot be compared
};

// `points` is the number of comparisons that share one chance of a false alarm. Both need their samples.
TimeChange compare_times(const Measurement& before, const Measurement& after, int64_t points,
                         const SlowdownRule& rule = {});

// The least change that would count as Slower, as a share. Only for a pair that is not refused.
double least_slowdown(const Measurement& before, const Measurement& after, int64_t points,
                      const SlowdownRule& rule = {});

// Why this can be compared with no other, as "was throttled"; or empty.
std::string unfit_to_compare(const Measurement& measurement);

enum class MethodDifference : uint8_t { None, Timer, Cache, Graph };
MethodDifference difference_in_method(const Measurement& before, const Measurement& after);

// Parzen's mid-quantile. Without ties it is the usual median. With them it moves smoothly between a timer's
// ticks, where the usual one jumps by a whole tick.
double mid_median(std::span<const double> samples);

struct TimePair {
  const Measurement* before = nullptr;
  const Measurement* after = nullptr;
};

// The second time over the first, with its 95% confidence interval.
struct TimeRatio {
  double value = 1;
  double low = 1;
  double high = 1;

  bool is_within_noise() const { return !(low > 1 || high < 1); }
};

// The geometric mean over at least one pair, all of which must be fit to compare. `intervals` is the number
// of intervals that shall all hold at once.
TimeRatio time_ratio(std::span<const TimePair> pairs, int64_t intervals, double process_noise);

}  // namespace moecheck
