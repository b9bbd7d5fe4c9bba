#include "harness/ceilings/calculated_floors.h"

#include <algorithm>

#include "cases/generate/outline.h"
#include "harness/bench/work.h"
#include "reference/core/error.h"
#include "reports/text.h"

namespace moecheck {
namespace {

// A given row stands in for the built-in one that it names, which fills its gaps.
std::vector<CalculatedFloors> devices_named(const std::string& name, const Hardware& hardware) {
  std::vector<CalculatedFloors> devices;
  for (const DataSheet* row : sheets_named(hardware.built_in, name)) {
    Device device{.name = row->device.name, .arch = row->device.arch};
    for (const DataSheet* given : sheets_named(hardware.given, device.name))
      fill_ceilings(device, given->device);
    fill_ceilings(device, row->device);
    devices.push_back({.device = std::move(device), .note = row->note});
  }
  for (const DataSheet* row : sheets_named(hardware.given, name)) {
    if (std::ranges::any_of(devices,
                            [&](const auto& other) { return other.device.name == row->device.name; }))
      continue;
    Device device = row->device;
    if (const auto rated = match_data_sheet(hardware.built_in, device).rated) fill_ceilings(device, *rated);
    if (!has_ceilings(device)) refuse("floors need a bandwidth and a peak, and {} lacks one", device.name);
    devices.push_back({.device = std::move(device), .note = row->note});
  }
  if (!devices.empty()) return devices;
  std::vector<std::string> known;
  for (const HardwareTable* table : {&hardware.given, &hardware.built_in}) {
    for (const DataSheet& row : table->rows) {
      for (const std::string& each : {row.device.arch, row.device.name}) {
        if (!each.empty() && std::ranges::count(known, each) == 0) known.push_back(each);
      }
    }
  }
  refuse_unknown("architecture or device", name, known);
}

}  // namespace

std::vector<CalculatedFloors> calculate_floors(const std::vector<std::string>& names,
                                               const Selection& selection, const Hardware& hardware) {
  std::vector<CalculatedFloors> devices;
  for (const std::string& name : names) {
    for (CalculatedFloors& named : devices_named(name, hardware)) {
      if (std::ranges::none_of(devices,
                               [&](const auto& other) { return other.device.name == named.device.name; }))
        devices.push_back(std::move(named));
    }
  }
  if (devices.empty()) return devices;
  const std::vector<SelectedCase> cases = select_cases(selection, Purpose::Time).cases;
  if (cases.empty()) refuse("no point of the grid has that scheme and size; give a --model");
  for (const SelectedCase& selected : cases) {
    const CaseLine& line = selected.line.value();
    const Work work = count_work(outline_layer(line), {});
    for (CalculatedFloors& floors : devices) {
      Measurement counted{.flops = work.flops, .bytes = work.bytes};
      counted.number_type = multiplying_type(floors.device, work.number_types);
      counted.floor_us = floor_us(floors.device, counted);
      floors.points.push_back({to_string(line), scheme_label(line.scheme), std::move(counted)});
    }
  }
  return devices;
}

std::string floors_text(const CalculatedFloors& floors) {
  const Device& device = floors.device;
  std::vector<std::vector<std::string>> points{{"case", "floor µs", "limit", "GFLOP", "MB"}};
  std::set<std::string> types;
  for (const CalculatedPoint& point : floors.points) {
    const Measurement& work = point.work;
    if (work.floor_us) types.insert(work.number_type);
    points.push_back({point.case_line, work.floor_us ? fmt::format("{:.1f}", *work.floor_us) : "-",
                      work.floor_us ? limit_of(device, work) : "no " + work.number_type + " peak",
                      fmt::format("{:.2f}", work.flops * 1e-9), fmt::format("{:.1f}", work.bytes * 1e-6)});
  }
  std::vector<std::vector<std::string>> ceilings{
      {"memory", fmt::format("{:.5g} GB/s", device.bandwidth->value * 1e-9), device.bandwidth->source}};
  for (const std::string& type : types) {
    const Ceiling& peak = device.peaks.at(type);
    ceilings.push_back({type, fmt::format("{:.6g} TFLOP/s", peak.value * 1e-12), peak.source});
  }
  return plain_text(fmt::format("{}{}: calculated floors. Nothing ran on this device.\n", device.name,
                                device.arch.empty() ? "" : " (" + device.arch + ")")) +
         text_table(ceilings) + (floors.note.empty() ? "" : plain_text(floors.note) + "\n") + "\n" +
         text_table(points);
}

}  // namespace moecheck
