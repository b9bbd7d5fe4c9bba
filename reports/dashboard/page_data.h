// The JSON that the page's scripts draw.
#pragma once

#include "reports/dashboard/dashboard.h"
#include "reports/dashboard/gates.h"
#include "reports/dashboard/trends.h"
#include "reports/hardware/run_devices.h"

namespace moecheck {

struct PageContents {
  const std::vector<StoredRun>& runs;
  const Standing& standing;
  const StoredRun& current;
  const std::vector<Trend>& trends;
  const std::vector<DeviceView>& devices;
  const GateVerdicts& verdicts;
  const std::vector<TwoWayComparison>& comparisons;
  const DashboardOptions& options;
};

// It holds no '<', '>' or '&', so it can stand inside a script element.
std::string page_data(const PageContents& contents);

}  // namespace moecheck
