#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "harness/cli/shared_options.h"
#include "harness/exit_code.h"
#include "harness/runs/selection.h"

namespace moecheck {

struct ReportOptions {
  std::vector<std::string> runs;
  std::string out;  // empty: moecheck-report, or nowhere if there are no runs
  std::string hardware;
  std::vector<std::string> baselines;
  RuleOptions rules;
  std::string commit_url;
  bool matrix = false;
  std::vector<std::string> archs;  // whose floors to calculate
  Selection selection;             // of those floors
};

ExitCode run_report(const ReportOptions& options);

// Writes report.html into `folder`, and keeps a different one that was there.
void write_page(const std::filesystem::path& folder, const std::string& html);

}  // namespace moecheck
