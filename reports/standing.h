// What many runs add up to: which results still stand.
#pragma once

#include <set>
#include <vector>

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
// As if there were only the runs with these indices, which must ascend.
Standing standing_of(const std::vector<StoredRun>& runs, const std::vector<size_t>& among);

// Equal for runs that would have the same cases, but for a change in their suite.
std::string selection_of(const StoredRun& run);

// The current results as one run, which is complete if all that they come from are.
StoredRun current_run(const std::vector<StoredRun>& runs, const Standing& standing);

}  // namespace moecheck
