// A framework's kernels side by side: which are right in what, and which is fastest.
#pragma once

#include "reports/summary.h"

namespace moecheck {

struct PassCount {
  int64_t passed = 0;
  int64_t failed = 0;
};

// One implementation, as one tactic ran it in one scheme. Only results that tell something are counted.
struct KernelRow {
  const Result* example = nullptr;  // for its backend, tactic, device and scheme
  std::string implementation;
  PassCount all;
  std::map<LayerOption, PassCount> by_option;
  std::optional<Verdict> weakest;           // of its passes, bar those of routing and properties alone
  std::optional<double> share_of_roofline;  // the geometric mean
};

// By device and scheme. The rows point into `run`.
std::vector<KernelRow> kernel_rows(const StoredRun& run);
// A column for each option that some row has tried.
Table kernel_table(const StoredRun& run);
// For each case that several kernels were timed on, their times, the fastest first. One that failed a case
// of that scheme is marked. Unless that case had a further option, it is not what the others are measured by.
Table choice_table(const StoredRun& run);
// What each declared loader does to the layer's error.
std::vector<std::string> loader_remarks(const StoredRun& run);

}  // namespace moecheck
