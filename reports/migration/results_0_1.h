// The values that a results file of release 0.1.0 holds only as words.
#pragma once

#include "reports/result.h"
#include "reports/stored_outcome.h"

namespace moecheck {

Failure failure_from_0_1(const StoredOutcome& stored);
// Changes nothing in a run that has those values. `unmet` are its sentences.
void complete_run_from_0_1(StoredRun& run, const std::vector<std::string>& unmet);

}  // namespace moecheck
