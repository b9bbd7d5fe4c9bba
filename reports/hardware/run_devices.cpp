#include "reports/hardware/run_devices.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "reports/roofline.h"

namespace moecheck {
namespace {

// Among the accelerators of one name.
struct DeviceVariety {
  std::set<int64_t> units;
  std::set<std::string> pci_ids;
};

std::string distinct_name(const Device& device, const DeviceVariety& variety) {
  std::string name = device.name;
  if (variety.pci_ids.size() > 1 && !device.pci_id.empty()) name += fmt::format(" ({})", device.pci_id);
  if (variety.units.size() > 1 && device.compute_units > 0)
    name += fmt::format(" ({} units)", device.compute_units);
  return name;
}

ReportedNames tell_devices_apart(std::vector<StoredRun>& runs) {
  std::map<std::string, DeviceVariety> varieties;
  for (const StoredRun& run : runs) {
    for (const Device& device : run.devices) {
      if (!device.accelerator) continue;
      if (device.compute_units > 0) varieties[device.name].units.insert(device.compute_units);
      if (!device.pci_id.empty()) varieties[device.name].pci_ids.insert(device.pci_id);
    }
  }
  ReportedNames reported;
  for (StoredRun& run : runs) {
    for (Device& device : run.devices) {
      const std::string name = distinct_name(device, varieties[device.name]);
      if (name == device.name) continue;
      for (Result& result : run.results) {
        if (result.device == device.name) result.device = name;
      }
      for (BackendRecord& backend : run.backends) {
        if (backend.device == device.name) backend.device = name;
      }
      reported[name] = std::exchange(device.name, name);
    }
  }
  return reported;
}

std::vector<std::string> type_and_wider(const std::string& type) {
  if (type == "fp4") return {type, "fp8", "bf16"};
  if (type == "fp8" || type == "int8") return {type, "bf16"};
  return {type};
}

// A stored floor stays as it is.
void add_missing_floors(StoredRun& run, const Hardware& hardware, const ReportedNames& reported) {
  for (Result& result : run.results) {
    if (!result.measurement || result.measurement->floor_us) continue;
    const auto device = std::ranges::find(run.devices, result.device, &Device::name);
    if (device == run.devices.end()) continue;
    const DeviceView view = view_of(*device, hardware, reported);
    for (const SheetMatch* match : {&view.given, &view.sheet})
      fill_ceilings(*device, match->rated.value_or(Device{}));
    Measurement& measurement = *result.measurement;
    measurement.number_type = multiplying_type(*device, type_and_wider(measurement.number_type));
    measurement.floor_us = floor_us(*device, measurement);
  }
}

}  // namespace

DeviceView view_of(const Device& device, const Hardware& hardware, const ReportedNames& reported) {
  Device as_reported = device;
  if (reported.contains(device.name)) as_reported.name = reported.at(device.name);
  return {device, match_data_sheet(hardware.given, as_reported),
          match_data_sheet(hardware.built_in, as_reported)};
}

ReportedNames complete_devices(std::vector<StoredRun>& runs, const Hardware& hardware) {
  ReportedNames reported = tell_devices_apart(runs);
  for (StoredRun& run : runs) add_missing_floors(run, hardware, reported);
  return reported;
}

}  // namespace moecheck
