#include "reports/hardware/data_sheet.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

namespace moecheck {
namespace {

// Lower case, with single spaces for runs of spaces and '_', and none around a slash.
std::string comparable(std::string_view name) {
  std::string result;
  bool gap = false;
  for (size_t i = 0; i < name.size(); ++i) {
    const char c = name[i];
    // A name that was copied from a web page may have no-break spaces.
    const bool no_break = name.substr(i).starts_with("\u00a0");
    if (no_break) ++i;
    if (no_break || c == ' ' || c == '_' || c == '\t') {
      gap = true;
      continue;
    }
    if (gap && c != '/' && !result.empty() && result.back() != '/') result += ' ';
    result += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    gap = false;
  }
  return result;
}

bool is_among(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name, comparable) != names.end();
}

bool is_called(const DataSheet& row, const std::string& name) {
  return comparable(row.device.name) == name || is_among(row.reported_as, name);
}

Device partition_of(const DataSheet& row, int64_t units) {
  Device part{.name = fmt::format("{}/{} of {}", units, row.device.compute_units, row.device.name),
              .peaks = row.device.peaks};
  for (auto& [type, peak] : part.peaks) {
    peak.value *= static_cast<double>(units) / static_cast<double>(row.device.compute_units);
    peak.source += fmt::format(", scaled to {} of {} compute units", units, row.device.compute_units);
  }
  return part;
}

// `slice` says that the device's name marks it as a MIG slice.
SheetMatch fit(const DataSheet& row, const Device& device, bool slice) {
  const std::string& name = row.device.name;
  if (!device.arch.empty() && !row.device.arch.empty() &&
      base_arch(device.arch) != base_arch(row.device.arch))
    return {.note = fmt::format("It is {}, and {} is {}.", device.arch, name, row.device.arch)};
  const int64_t units = device.compute_units;
  const int64_t whole = row.device.compute_units;
  if (units <= 0 || whole <= 0) {
    if (!slice && !(row.needs_compute_units && units <= 0)) return {row.device, row.note};
    return {.note =
                fmt::format("Without a count of compute units, it cannot be told to be a whole {}.", name)};
  }
  const bool about_equal = row.unconfirmed.contains("compute_units") && 10 * std::abs(units - whole) < whole;
  if (!slice && (units == whole || about_equal)) return {row.device, row.note};
  if (units <= whole && (slice || whole % units == 0))
    return {partition_of(row, units), "A partition's share of the bandwidth is not known."};
  return {.note = fmt::format("It has {} compute units, and {} has {}.", units, name, whole)};
}

// A lower bound that gives way is remembered in the source.
void fill(std::optional<Ceiling>& own, const std::optional<Ceiling>& other) {
  if (!other || (own && (!own->lower_bound || other->lower_bound))) return;
  const std::string replaced = own ? fmt::format("; in place of a lower bound ({})", own->source) : "";
  own = other;
  own->source += replaced;
}

}  // namespace

SheetMatch match_data_sheet(const HardwareTable& table, const Device& device) {
  const std::string name = comparable(device.name);
  const std::string parent = name.substr(0, name.find(" mig "));
  std::vector<SheetMatch> matches;
  for (const DataSheet& row : table.rows) {
    if (is_called(row, name)) matches.push_back(fit(row, device, false));
  }
  for (const DataSheet& row : table.rows) {
    if (parent != name && is_called(row, parent)) matches.push_back(fit(row, device, true));
  }
  for (const DataSheet& row : table.rows) {
    if (is_among(row.pci_ids, comparable(device.pci_id))) matches.push_back(fit(row, device, parent != name));
  }
  // A row of the whole device, which alone has a bandwidth, comes before a share of a larger one.
  const auto best = std::ranges::max_element(matches, {}, [](const SheetMatch& match) {
    return match.rated ? (match.rated->bandwidth ? 2 : 1) : 0;
  });
  return best == matches.end() ? SheetMatch{} : *best;
}

std::vector<const DataSheet*> sheets_named(const HardwareTable& table, std::string_view name) {
  const auto squeezed = [](std::string text) {
    std::erase_if(text, [](char c) { return c == ' ' || c == '-' || c == '_'; });
    return comparable(text);
  };
  const std::string wanted = squeezed(std::string(name));
  const std::string arch = squeezed(base_arch(name));
  std::vector<const DataSheet*> rows;
  for (const DataSheet& row : table.rows) {
    if (squeezed(row.device.name) == wanted || std::ranges::count(row.reported_as, wanted, squeezed) > 0 ||
        (!arch.empty() && squeezed(base_arch(row.device.arch)) == arch))
      rows.push_back(&row);
  }
  return rows;
}

std::string base_arch(std::string_view arch) {
  std::string base(arch.substr(0, arch.find(':')));
  if (base.starts_with("sm") && (base.ends_with('a') || base.ends_with('f'))) base.pop_back();
  return base;
}

void fill_ceilings(Device& device, const Device& other) {
  fill(device.bandwidth, other.bandwidth);
  fill(device.link, other.link);
  for (const auto& [type, peak] : other.peaks) {
    std::optional<Ceiling> own;
    if (device.peaks.contains(type)) own = device.peaks.at(type);
    fill(own, peak);
    device.peaks[type] = *own;
  }
}

bool has_ceilings(const Device& device) {
  return device.bandwidth && !device.bandwidth->lower_bound &&
         std::ranges::any_of(device.peaks, [](const auto& peak) { return !peak.second.lower_bound; });
}

}  // namespace moecheck
