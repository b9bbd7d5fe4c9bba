// The devices of many runs, made ready to stand side by side.
#pragma once

#include "reports/hardware/data_sheet.h"

namespace moecheck {

// What each renamed device had called itself.
using ReportedNames = std::map<std::string, std::string>;

// Renames different devices that report one name, as a GPU and its partition do, so that their times are
// never mixed. Then gives a floor to each time that has none, where `hardware` knows the device.
ReportedNames complete_devices(std::vector<StoredRun>& runs, const Hardware& hardware);

struct DeviceView {
  Device device;  // with the ceilings that its floors rest on
  SheetMatch given;
  SheetMatch sheet;
};

DeviceView view_of(const Device& device, const Hardware& hardware, const ReportedNames& reported);

}  // namespace moecheck
