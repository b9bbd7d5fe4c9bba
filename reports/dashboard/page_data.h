// The JSON that the page's scripts draw.
#pragma once

#include "reports/dashboard/history.h"
#include "reports/hardware/data_sheet.h"
#include "reports/roofline.h"

namespace moecheck {

struct DeviceView {
  Device device;  // with the ceilings that its floors rest on
  SheetMatch given;
  SheetMatch sheet;
};

struct PageContents {
  const std::vector<StoredRun>& runs;
  const Standing& standing;
  const StoredRun& current;
  const std::vector<std::vector<TrendStep>>& trends;
  const std::vector<DeviceView>& devices;
  const std::vector<CalculatedFloors>& calculated;
};

// It holds no '<', '>' or '&', so it can stand inside a script element.
std::string page_data(const PageContents& contents);

}  // namespace moecheck
