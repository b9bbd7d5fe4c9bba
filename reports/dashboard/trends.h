// How each point's time has moved over the runs.
#pragma once

#include <vector>

#include "reports/gate/slowdown.h"

namespace moecheck {

struct TrendStep {
  const Result* result = nullptr;
  size_t run = 0;
  std::optional<size_t> compared_with;  // an earlier step; absent if none could be
  TimeChange change;
};

struct Trend {
  std::vector<TrendStep> steps;
  // The step that the last one is held to: the last that was accepted, or without one the first, or the last
  // speed-up. Absent if the last step is itself accepted, or is the first.
  std::optional<size_t> baseline;
  TimeChange since_baseline;
};

// One for each timed point. Each time is put to the gate's test against the last one that was fit for it.
std::vector<Trend> trends_of(const std::vector<StoredRun>& runs, const SlowdownRule& rule);

}  // namespace moecheck
