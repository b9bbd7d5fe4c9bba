// From the answers of all ranks to one.
#pragma once

#include "harness/backend/backend.h"

namespace moecheck {

// Drops the names that `others` lacks.
void keep_common(std::vector<std::string>& names, const std::vector<std::string>& others);

// What all of them offer, claim and declare.
Acceptance merge_acceptances(const std::vector<Acceptance>& ranks);
// Their rows in order, and the checks that applied to all. No outputs unless every rank gave its own.
RunResult merge_runs(const Problem& whole, const std::vector<RunResult>& ranks);
// The slowest rank's times and the lowest clocks.
Timing merge_timings(const Problem& whole, const std::vector<Timing>& ranks);
// The best rank's rates, since a floor is the least time.
Repeats merge_repeats(const Problem& whole, const std::vector<Repeats>& ranks);
Params merge_ceilings(const std::vector<Ceilings>& ranks);

}  // namespace moecheck
