#pragma once

#include "reports/result.h"

namespace moecheck {

// Running every known fault takes longer than the case itself, so only so many failures of one cause get
// that.
inline constexpr int64_t kMostSearchesForAFault = 12;

// Sorts the run's failures by cause, from what is stored with them, and sets `groups`. If the run `is_whole`,
// each failure also takes on its group's culprit.
void group_failures(StoredRun& run, bool is_whole);

}  // namespace moecheck
