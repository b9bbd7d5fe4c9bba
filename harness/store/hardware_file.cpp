#include "harness/store/hardware_file.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "cases/files/json.h"
#include "harness/store/run_file.h"
#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reports/text.h"

namespace moecheck {

std::map<std::string, std::string_view> embedded_hardware();

namespace {

using Names = std::vector<std::string>;

constexpr int64_t kHardwareFormat = 1;
constexpr double kGiga = 1e9;
constexpr double kTera = 1e12;
// A thousand times any device's figure in the table's units, and far below one in bytes or operations.
constexpr double kLargestFigure = 1e8;

const Names kNumberTypes{"fp32", "tf32", "bf16", "fp16", "fp8", "int8", "fp4"};

std::string known_name(const std::string& name, std::string_view kind, const Names& known) {
  const auto found =
      std::ranges::find_if(known, [&](const std::string& each) { return same_name(each, name); });
  if (found == known.end()) refuse_unknown(kind, name, known);
  return *found;
}

// The object, with its keys spelled as in `known`.
Json with_known_keys(const Json& object, std::string_view what, std::string_view kind, const Names& known) {
  Json spelled = Json::object();
  for (const auto& [typed, value] : members(object, what)) {
    const std::string key = known_name(typed, kind, known);
    if (!spelled.emplace(key, Json(value)).second) refuse("'{}' is given twice", key);
  }
  return spelled;
}

std::string text_of(const Json& value, std::string_view key) {
  if (const auto* text = as<std::string>(value)) return *text;
  if (!value.is_null()) refuse("'{}' must be text, not {}", key, to_json_text(value));
  return "";
}

Names texts_of(const Json& value, std::string_view key) {
  if (const auto* one = as<std::string>(value)) return {*one};
  Names texts;
  for (const Json& item : items(value, key)) texts.push_back(text_of(item, key));
  std::erase(texts, "");
  return texts;
}

// 0 if it is absent.
double figure_of(const Json& object, std::string_view key) {
  const Json& value = member(object, key);
  if (value.is_null()) return 0;
  if (!value.is_number()) refuse("'{}' must be a number, not {}", key, to_json_text(value));
  const auto figure = value.get<double>();
  if (std::isnan(figure) || figure <= 0) refuse("'{}' must be above 0; leave out what the device lacks", key);
  if (figure > kLargestFigure) refuse("'{}' is {:g}; rates are in GB/s and TFLOP/s", key, figure);
  return figure;
}

std::string canonical_pci_id(const std::string& text) {
  const size_t prefix = text.starts_with("0x") || text.starts_with("0X") ? 2 : 0;
  uint16_t id = 0;
  const auto [end, error] = std::from_chars(text.data() + prefix, text.data() + text.size(), id, 16);
  if (error != std::errc() || end != text.data() + text.size())
    refuse("'{}' is no PCI device id, such as 0x74a1", text);
  return fmt::format("{:#06x}", id);
}

void read_rates(DataSheet& row, const Json& object, const std::string& origin) {
  const auto ceiling = [&](double value, const std::string& key) -> std::optional<Ceiling> {
    if (value == 0) return std::nullopt;
    return Ceiling{value, fmt::format("{}: {}{}", origin, row.device.name,
                                      row.unconfirmed.contains(key) ? ", unconfirmed" : "")};
  };
  row.device.bandwidth = ceiling(figure_of(object, "bandwidth_gbs") * kGiga, "bandwidth");
  row.device.link = ceiling(figure_of(object, "link_gbs") * kGiga, "link");
  const Json peaks =
      with_known_keys(member(object, "peak_tflops"), "'peak_tflops'", "number type", kNumberTypes);
  for (const std::string& type : kNumberTypes) {
    if (const auto peak = ceiling(figure_of(peaks, type) * kTera, type)) row.device.peaks[type] = *peak;
  }
  if (!row.device.bandwidth && !row.device.link && row.device.peaks.empty())
    refuse("it gives none of 'bandwidth_gbs', 'link_gbs' and 'peak_tflops'");
}

DataSheet read_row(const Json& entry, const std::string& origin) {
  const Json object = with_known_keys(
      entry, "a device", "key",
      {"name", "arch", "reported_as", "pci_ids", "needs_compute_units", "compute_units", "memory_gb",
       "cache_mib", "bandwidth_gbs", "link_gbs", "peak_tflops", "unconfirmed", "sources", "note"});
  const double units = figure_of(object, "compute_units");
  if (units != std::floor(units)) refuse("'compute_units' must be a whole number");
  const Json& flag = member(object, "needs_compute_units");
  if (!flag.is_null() && as<bool>(flag) == nullptr) refuse("'needs_compute_units' must be true or false");
  DataSheet row{.device = {.name = text_of(member(object, "name"), "name"),
                           .arch = text_of(member(object, "arch"), "arch"),
                           .compute_units = std::llround(units),
                           .memory_bytes = std::llround(figure_of(object, "memory_gb") * kGiga)},
                .reported_as = texts_of(member(object, "reported_as"), "reported_as"),
                .needs_compute_units = !flag.is_null() && *as<bool>(flag),
                .cache_mib = figure_of(object, "cache_mib"),
                .sources = texts_of(member(object, "sources"), "sources"),
                .note = text_of(member(object, "note"), "note")};
  if (row.device.name.empty()) refuse("'name' is missing");
  for (const std::string& id : texts_of(member(object, "pci_ids"), "pci_ids"))
    row.pci_ids.push_back(canonical_pci_id(id));
  Names figures{"compute_units", "memory", "cache", "bandwidth", "link"};
  figures.insert(figures.end(), kNumberTypes.begin(), kNumberTypes.end());
  for (const std::string& name : texts_of(member(object, "unconfirmed"), "unconfirmed"))
    row.unconfirmed.insert(known_name(name, "figure in 'unconfirmed'", figures));
  read_rates(row, object, origin);
  return row;
}

// `origin` starts the source of each ceiling.
HardwareTable read_table(const Json& document, const std::string& origin) {
  const Json object = with_known_keys(document, "a hardware table", "key", {"format", "sources", "devices"});
  if (const double format = figure_of(object, "format"); format != 0 && format != kHardwareFormat)
    refuse("it has format {}, and this moecheck reads format {}", format, kHardwareFormat);
  HardwareTable table;
  for (const auto& [key, value] : members(member(object, "sources"), "'sources'"))
    table.sources[key] = text_of(value, key);
  for (const Json& entry : items(member(object, "devices"), "'devices'")) {
    try {
      DataSheet row = read_row(entry, origin);
      for (const DataSheet& earlier : table.rows) {
        if (same_name(earlier.device.name, row.device.name)) refuse("'{}' is given twice", row.device.name);
      }
      table.rows.push_back(std::move(row));
    } catch (const InputError& error) {
      refuse("device {}: {}", table.rows.size() + 1, error.what());
    }
  }
  if (table.rows.empty()) refuse("it lists no 'devices'");
  return table;
}

HardwareTable table_of_run(const std::string& file) {
  const StoredRun run = read_run(file);
  const std::string stored =
      run.started.empty() ? " (stored)" : " (stored " + run.started.substr(0, 10) + ")";
  HardwareTable table;
  for (Device device : run.devices) {
    if (!has_ceilings(device)) continue;
    const auto mark = [&](Ceiling& ceiling) {
      if (!std::isfinite(ceiling.value) || ceiling.value <= 0)
        refuse("{} gives {} a ceiling of {}", file, device.name, ceiling.value);
      if (ceiling.source.find(" (stored") == std::string::npos) ceiling.source += stored;
    };
    mark(*device.bandwidth);
    if (device.link) mark(*device.link);
    for (auto& [type, peak] : device.peaks) mark(peak);
    table.rows.push_back({.device = std::move(device)});
  }
  if (table.rows.empty()) refuse("{} holds no device's ceilings; a run of 'moecheck bench' has them", file);
  return table;
}

HardwareTable read_given(const std::string& file) {
  if (std::error_code ignored; std::filesystem::is_directory(file, ignored)) return table_of_run(file);
  const Json document = read_json_file(file);
  if (!member(document, "run").is_null()) return table_of_run(file);
  try {
    return read_table(document, "given in " + std::filesystem::path(file).filename().string());
  } catch (const InputError& error) {
    refuse("{}: {}", file, error.what());
  }
}

Names listed_row(const DataSheet& row) {
  const Device& device = row.device;
  const auto cell = [&](double value, const std::string& key) {
    return value == 0 ? "-" : fmt::format("{:g}{}", value, row.unconfirmed.contains(key) ? "?" : "");
  };
  Names cells{device.name, device.arch, cell(static_cast<double>(device.compute_units), "compute_units")};
  for (const std::string& type : kNumberTypes)
    cells.push_back(cell(device.peaks.contains(type) ? device.peaks.at(type).value / kTera : 0, type));
  cells.insert(cells.end(), {cell(device.bandwidth.value_or(Ceiling{}).value / kGiga, "bandwidth"),
                             cell(device.link.value_or(Ceiling{}).value / kGiga, "link"),
                             cell(static_cast<double>(device.memory_bytes) / kGiga, "memory"),
                             cell(row.cache_mib, "cache"), join(row.sources, " ")});
  return cells;
}

}  // namespace

Hardware load_hardware(const std::string& file) {
  return {read_table(parse_json(embedded_hardware().at("devices.json"), "devices.json"), "data sheet"),
          file.empty() ? HardwareTable{} : read_given(file)};
}

Table hardware_rows() {
  const HardwareTable table = load_hardware().built_in;
  Table rows{{"device", "arch", "units"}};
  rows[0].insert(rows[0].end(), kNumberTypes.begin(), kNumberTypes.end());
  rows[0].insert(rows[0].end(), {"GB/s", "link", "GB", "cache MiB", "sources"});
  for (const DataSheet& row : table.rows) rows.push_back(listed_row(row));
  return rows;
}

std::string hardware_notes() {
  const HardwareTable table = load_hardware().built_in;
  Table notes;
  for (const DataSheet& row : table.rows) {
    if (!row.note.empty()) notes.push_back({row.device.name, row.note});
  }
  Table sources;
  for (const auto& [key, source] : table.sources) sources.push_back({key, source});
  return fmt::format(
      "\nPeaks are dense, in TFLOP/s, with FP32 or INT32 accumulation. The link is in GB/s, in one "
      "direction.\n"
      "?: unconfirmed. -: not supported, or not known.\n\n{}\n{}",
      text_table(notes), text_table(sources));
}

}  // namespace moecheck
