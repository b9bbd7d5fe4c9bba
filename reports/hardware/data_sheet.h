// What devices are said to reach, and which device a row of such figures belongs to.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "reports/result.h"

namespace moecheck {

struct DataSheet {
  Device device;  // under the row's own name; every ceiling says where it is from
  std::vector<std::string> reported_as;
  std::vector<std::string> pci_ids;
  bool needs_compute_units = false;  // partitions or other parts report the same name
  double cache_mib = 0;
  std::set<std::string> unconfirmed;  // "bandwidth", "compute_units", a number type, ...
  std::vector<std::string> sources;
  std::string note;
};

struct HardwareTable {
  std::vector<DataSheet> rows;
  std::map<std::string, std::string> sources;  // by the keys that rows cite
};

struct Hardware {
  HardwareTable built_in;
  HardwareTable given;  // by --hardware
};

struct SheetMatch {
  // The row's name, with the ceilings that hold for the device: a partition gets its share of the peaks
  // alone.
  std::optional<Device> rated;
  std::string note;  // the row's own, or why a row of that name is not this device's
};

// By whole name, or else by PCI id, and never by architecture alone.
SheetMatch match_data_sheet(const HardwareTable& table, const Device& device);

// Rows with this name, reported name or architecture.
std::vector<const DataSheet*> sheets_named(const HardwareTable& table, std::string_view name);

// "gfx942:sramecc+:xnack-" is "gfx942", and "sm_90a" is "sm_90".
std::string base_arch(std::string_view arch);

// Takes the ceilings of `other` that `device` lacks, or has only as lower bounds.
void fill_ceilings(Device& device, const Device& other);

// Whether it has a bandwidth and a peak, lower bounds aside.
bool has_ceilings(const Device& device);

}  // namespace moecheck
