// Whether one point got slower. docs/gate.md gives the method and its measured error rates.
#pragma once

#include <cstdint>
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

}  // namespace moecheck
