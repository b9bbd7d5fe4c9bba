// A run in the formats of other tools. docs/results.md describes them.
#pragma once

#include <string>

#include "reports/result.h"

namespace moecheck {

// Google Benchmark's JSON, with a repetition for each sample. Only timed results are in it.
std::string benchmark_json(const StoredRun& run);
// RFC 4180, with a row for each result. No cell is a formula to a spreadsheet.
std::string results_csv(const StoredRun& run);
// OpenMetrics text that is also Prometheus's older format.
std::string open_metrics(const StoredRun& run);

}  // namespace moecheck
