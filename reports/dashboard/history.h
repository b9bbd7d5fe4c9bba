// What many runs add up to: which results still stand, and how each point's time has moved.
#pragma once

#include <set>
#include <vector>

#include "reports/gate/slowdown.h"
#include "reports/result.h"

namespace moecheck {

// Everything here points into runs that are in order of time, and counts them from 0.
struct Sighting {
  const Result* result = nullptr;
  size_t run = 0;
  size_t failing_since = 0;       // the first run of its unbroken failure
  std::optional<Status> outcome;  // of an earlier failure: the case's status now, if it still runs
};

struct Standing {
  std::vector<Sighting> current;           // in the order of the runs
  std::vector<Sighting> earlier_failures;  // the last of each case, the newest first
  std::set<size_t> runs;                   // that the current state rests on, or that failed to renew it
};

// The newest result of each case stands, until a complete run that was asked for the same goes without it.
Standing standing_of(const std::vector<StoredRun>& runs);

// The current results as one run, which is complete if all that they come from are.
StoredRun current_run(const std::vector<StoredRun>& runs, const Standing& standing);

struct TrendStep {
  const Result* result = nullptr;
  size_t run = 0;
  std::optional<size_t> compared_with;  // an earlier step; absent if none could be
  TimeChange change;
  bool slower_than_baseline = false;
};

// For each timed point, its times. Each is put to the gate's test against the last one that was fit for it,
// and against its baseline: the last that was accepted, or without one the first, or the last speed-up.
std::vector<std::vector<TrendStep>> trends_of(const std::vector<StoredRun>& runs);

}  // namespace moecheck
