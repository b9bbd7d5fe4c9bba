#include "reports/dashboard/dashboard.h"

#include <fmt/core.h>

#include <algorithm>

#include "reports/dashboard/page_data.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {

std::map<std::string, std::string_view> embedded_page();

namespace {

constexpr std::string_view kChartLibrary = "chart.min.js";

using ReportedNames = std::map<std::string, std::string>;

// A partition reports the name of the whole device, and its times must not be mixed with the whole's.
// Returns what the renamed devices called themselves.
ReportedNames tell_devices_apart(std::vector<StoredRun>& runs) {
  std::map<std::string, std::set<int64_t>> sizes;
  for (const StoredRun& run : runs) {
    for (const Device& device : run.devices) {
      if (device.compute_units > 0 && device.accelerator) sizes[device.name].insert(device.compute_units);
    }
  }
  ReportedNames reported;
  for (StoredRun& run : runs) {
    for (Device& device : run.devices) {
      if (sizes[device.name].size() < 2 || device.compute_units <= 0) continue;
      const std::string name = fmt::format("{} ({} units)", device.name, device.compute_units);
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

DeviceView view_of(const Device& device, const Hardware& hardware, const ReportedNames& reported) {
  Device as_reported = device;
  if (reported.contains(device.name)) as_reported.name = reported.at(device.name);
  return {device, match_data_sheet(hardware.given, as_reported),
          match_data_sheet(hardware.built_in, as_reported)};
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

// Of the points that still stand, those that the gate would call slower than their baseline.
int64_t count_slowdowns(const std::vector<std::vector<TrendStep>>& trends, const Standing& standing) {
  std::set<const Result*> current;
  for (const Sighting& sighting : standing.current) current.insert(sighting.result);
  return std::ranges::count_if(trends, [&](const std::vector<TrendStep>& steps) {
    return steps.back().slower_than_baseline && current.contains(steps.back().result);
  });
}

// As "The check run of 2025-01-02 on gpu7 (smoke, cuda)".
std::string run_name(const StoredRun& run) {
  std::string details = run.suite;
  for (const BackendRecord& backend : run.backends) details += (details.empty() ? "" : ", ") + backend.name;
  return fmt::format("The {}run of {} on {}{}", run.kind.empty() ? "" : run.kind + " ",
                     run.started.empty() ? "an unknown day" : run.started.substr(0, 10), run.host,
                     details.empty() ? "" : " (" + details + ")");
}

// What keeps the page from being green, besides failures and slowdowns.
std::vector<std::string> warnings_of(const std::vector<StoredRun>& runs, const Standing& standing) {
  std::vector<std::string> warnings;
  for (const size_t index : standing.runs) {
    const StoredRun& run = runs[index];
    if (!run.complete) warnings.push_back(run_name(run) + " is incomplete.");
    if (run.shards > 1)
      warnings.push_back(fmt::format("{} is only shard {}/{}.", run_name(run), run.shard, run.shards));
    if (run.complete && runs.size() > 1 && checked_nothing(run))
      warnings.push_back(run_name(run) + " checked nothing.");
    for (const Unmet& unmet : run.unmet)
      warnings.push_back(fmt::format("{}: {}.", run_name(run), unmet_text(unmet)));
  }
  return warnings;
}

struct Heading {
  std::string_view mood;
  std::string text;
};

Heading heading_of(const StoredRun& current, int64_t slowdowns, bool warned) {
  const int64_t passed = count_proofs(current);
  const int64_t failed = count_failures(current);
  if (passed + failed == 0) return {"bad", "Nothing was checked"};
  std::string text = failed > 0 ? counted(failed, "failure") : "";
  if (slowdowns > 0) text += (text.empty() ? "" : " and ") + counted(slowdowns, "slowdown");
  if (!text.empty()) return {"bad", text + (warned ? ", and not all was checked" : "")};
  if (warned)
    return {"bad", fmt::format("Incomplete: {} passed, but not all was checked", with_commas(passed))};
  return {"good", fmt::format("No failure in {}", counted(passed, "checked result"))};
}

std::string list_html(std::string_view id, const std::vector<std::string>& items) {
  std::string html;
  for (const std::string& item : items) html += "<li>" + escape_markup(item) + "</li>\n";
  return html.empty() ? html : fmt::format("<ul id=\"{}\">\n{}</ul>", id, html);
}

// The warnings already say what was cut short or not met.
std::string remarks_html(StoredRun current) {
  current.complete = true;
  current.unmet.clear();
  return list_html("remarks", remarks(current));
}

// The sections' files declare functions only, so their order does not matter.
std::string page_script(const std::map<std::string, std::string_view>& files) {
  std::string script(files.at("common.js"));
  for (const auto& [name, text] : files) {
    if (name.ends_with(".js") && name != "common.js" && name != "main.js" && name != kChartLibrary)
      script += text;
  }
  return script.append(files.at("main.js"));
}

}  // namespace

Dashboard make_dashboard(std::vector<StoredRun> runs, const Hardware& hardware,
                         const std::vector<CalculatedFloors>& calculated) {
  std::ranges::stable_sort(runs, {}, &StoredRun::started);
  const ReportedNames reported = tell_devices_apart(runs);
  for (StoredRun& run : runs) add_missing_floors(run, hardware, reported);
  const Standing standing = standing_of(runs);
  const auto trends = runs.size() > 1 ? trends_of(runs) : std::vector<std::vector<TrendStep>>();
  StoredRun current = current_run(runs, standing);

  std::vector<DeviceView> devices;
  devices.reserve(current.devices.size());
  for (const Device& device : current.devices) devices.push_back(view_of(device, hardware, reported));
  const std::vector<std::string> warnings = warnings_of(runs, standing);
  Heading heading = runs.empty() ? Heading{"plain", "Calculated floors: nothing was run"}
                                 : heading_of(current, count_slowdowns(trends, standing), !warnings.empty());
  const auto files = embedded_page();
  std::string html = fmt::format(
      fmt::runtime(files.at("page.html")), fmt::arg("mood", heading.mood), fmt::arg("headline", heading.text),
      fmt::arg("warnings", list_html("warnings", warnings)),
      fmt::arg("remarks", runs.empty() ? "" : remarks_html(current)),
      fmt::arg("style", files.at("style.css")),
      fmt::arg("data", page_data({runs, standing, current, trends, devices, calculated})),
      fmt::arg("library", files.at(std::string(kChartLibrary))), fmt::arg("script", page_script(files)));
  return {std::move(html), std::move(heading.text), std::move(current)};
}

}  // namespace moecheck
