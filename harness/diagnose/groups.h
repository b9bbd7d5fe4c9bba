#pragma once

#include "reports/result.h"

namespace moecheck {

// Sorts the run's failures by cause, from what is stored with them, and sets `groups`. If the run `is_whole`,
// each failure also takes on its group's culprit.
void group_failures(StoredRun& run, bool is_whole);

}  // namespace moecheck
