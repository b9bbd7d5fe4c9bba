// report.html: one file, which opens offline. docs/dashboard.md describes it.
#pragma once

#include <string>
#include <vector>

#include "reports/compare/comparison.h"
#include "reports/gate/gate.h"
#include "reports/hardware/data_sheet.h"
#include "reports/result.h"
#include "reports/roofline.h"

namespace moecheck {

struct DashboardOptions {
  std::vector<CalculatedFloors> calculated;
  GateRules rules;
  std::string commit_url;  // a web address to which a commit's name is appended; empty for no links
  std::optional<TwoWayComparison> comparison;  // that the page opens with
  bool baselines_were_named = false;           // and not just found among the runs
};

struct Dashboard {
  std::string html;
  std::string headline;
  StoredRun current;  // the results that still stand, as one run
};

// The runs may come in any order.
Dashboard make_dashboard(std::vector<StoredRun> runs, const Hardware& hardware,
                         const DashboardOptions& options = {});

}  // namespace moecheck
