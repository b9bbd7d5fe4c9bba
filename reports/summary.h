// The counts and sentences that every report of a run shares.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "reports/result.h"

namespace moecheck {

using Table = std::vector<std::vector<std::string>>;  // the first row is the header

int64_t count_status(const StoredRun& run, Status status);
int64_t count_failures(const StoredRun& run);
// By Outcome's rule.
int64_t count_proofs(const StoredRun& run);
bool checked_nothing(const StoredRun& run);

// A row for each backend and scheme: passes by verdict, then the other statuses.
Table verdict_table(const StoredRun& run);
// A row for each backend and rung, from the lowest. Only the header if the suite is no ladder.
Table ladder_table(const StoredRun& run);
// How many cases each backend did not take, or that were skipped, by reason.
Table unchecked_table(const StoredRun& run);
Table missed_checks_table(const StoredRun& run);

// What a reader must not miss: backends that did not start, no GPU, a failed rung, the % of roofline.
std::vector<std::string> remarks(const StoredRun& run);
std::string headline(const StoredRun& run);

// The time of a call that did not pass says nothing.
bool has_good_time(const Result& result);
// Its scheme, or for an op that has none "(op)".
std::string scheme_or_op(const Result& result);
// "backend", or "backend/tactic".
std::string subject_of(const Result& result);
// A failed result as labelled lines. A label may be empty.
std::vector<std::pair<std::string, std::string>> failure_lines(const Result& result);

}  // namespace moecheck
