#pragma once

#include <string>
#include <vector>

#include "harness/exit_code.h"
#include "harness/runs/selection.h"

namespace moecheck {

struct ReportOptions {
  std::vector<std::string> runs;
  std::string out;  // empty: moecheck-report, or nowhere if there are no runs
  std::string hardware;
  bool matrix = false;
  std::vector<std::string> archs;  // whose floors to calculate
  Selection selection;             // of those floors
};

ExitCode run_report(const ReportOptions& options);

}  // namespace moecheck
