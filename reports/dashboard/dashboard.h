// report.html: one file, which opens offline. docs/dashboard.md describes it.
#pragma once

#include <string>
#include <vector>

#include "reports/hardware/data_sheet.h"
#include "reports/result.h"
#include "reports/roofline.h"

namespace moecheck {

struct Dashboard {
  std::string html;
  std::string headline;
  StoredRun current;  // the results that still stand, as one run
};

// The runs may come in any order.
Dashboard make_dashboard(std::vector<StoredRun> runs, const Hardware& hardware,
                         const std::vector<CalculatedFloors>& calculated = {});

}  // namespace moecheck
