#include "reports/dashboard/dashboard.h"

#include <fmt/core.h>

#include <algorithm>

#include "reports/dashboard/page_data.h"
#include "reports/dashboard/usual_comparisons.h"
#include "reports/gate/gate_text.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {

std::map<std::string, std::string_view> embedded_page();

namespace {

constexpr std::string_view kChartLibrary = "chart.min.js";

// Of the points that still stand, those that the gate would call slower than their baseline.
int64_t count_slowdowns(const std::vector<Trend>& trends, const Standing& standing) {
  std::set<const Result*> current;
  for (const Sighting& sighting : standing.current) current.insert(sighting.result);
  return std::ranges::count_if(trends, [&](const Trend& trend) {
    return trend.since_baseline.kind == TimeChange::Kind::Slower &&
           current.contains(trend.steps.back().result);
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

// As "The gate failed: Changed bits". Empty if every gate passed.
std::string gate_trouble(const std::vector<GatedRun>& gates) {
  if (gates.empty()) return "";
  const GateReport& worst =
      std::ranges::max_element(gates, {}, [](const GatedRun& gate) { return gate.report.outcome(); })->report;
  if (worst.outcome() == GateOutcome::Passed) return "";
  return fmt::format("The gate {}: {}", worst.outcome() == GateOutcome::Failed ? "failed" : "did not pass",
                     sections_of(worst).front().title);
}

Heading heading_of(const StoredRun& current, const Standing& standing, const GateVerdicts& verdicts,
                   int64_t slowdowns, bool warned) {
  const int64_t passed = count_proofs(current);
  const int64_t known = std::ranges::count_if(
      standing.current, [&](const Sighting& sighting) { return verdicts.known.contains(sighting.result); });
  const int64_t failed = count_failures(current) - known;
  if (passed + failed + known == 0) return {"bad", "Nothing was checked"};
  std::string text = failed > 0 ? counted(failed, known > 0 ? "new failure" : "failure") : "";
  if (slowdowns > 0) text += (text.empty() ? "" : " and ") + counted(slowdowns, "slowdown");
  if (!text.empty()) return {"bad", text + (warned ? ", and not all was checked" : "")};
  if (warned)
    return {"bad", fmt::format("Incomplete: {} passed, but not all was checked", with_commas(passed))};
  if (std::string trouble = gate_trouble(verdicts.gates); !trouble.empty())
    return {"bad", std::move(trouble)};
  if (known > 0)
    return {passed > 0 ? "warn" : "bad", fmt::format("{} passed, with {} and no new one", with_commas(passed),
                                                     counted(known, "known failure"))};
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

// Between the first file and the last, none uses another while it loads, so their order does not matter.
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
                         const DashboardOptions& options) {
  std::ranges::stable_sort(runs, {}, &StoredRun::started);
  const ReportedNames reported = complete_devices(runs, hardware);
  const Standing standing = standing_of(runs);
  const SlowdownRule& rule = options.rules.slowdown;
  const std::vector<Trend> trends = runs.size() > 1 ? trends_of(runs, rule) : std::vector<Trend>();
  const GateVerdicts verdicts = gate_newest_runs(runs, standing, options.rules, options.baselines_were_named);
  std::vector<TwoWayComparison> comparisons =
      usual_comparisons(runs, standing, verdicts.gates, rule.process_noise);
  if (options.comparison) comparisons.insert(comparisons.begin(), *options.comparison);
  StoredRun current = current_run(runs, standing);

  std::vector<DeviceView> devices;
  devices.reserve(current.devices.size());
  for (const Device& device : current.devices) devices.push_back(view_of(device, hardware, reported));
  const std::vector<std::string> warnings = warnings_of(runs, standing);
  Heading heading = runs.empty() ? Heading{"plain", "Calculated floors: nothing was run"}
                                 : heading_of(current, standing, verdicts, count_slowdowns(trends, standing),
                                              !warnings.empty());
  const auto files = embedded_page();
  std::string html = fmt::format(
      fmt::runtime(files.at("page.html")), fmt::arg("mood", heading.mood), fmt::arg("headline", heading.text),
      fmt::arg("warnings", list_html("warnings", warnings)),
      fmt::arg("remarks", runs.empty() ? "" : remarks_html(current)),
      fmt::arg("style", files.at("style.css")),
      fmt::arg("data", page_data({runs, standing, current, trends, devices, verdicts, comparisons, options})),
      fmt::arg("library", files.at(std::string(kChartLibrary))), fmt::arg("script", page_script(files)));
  return {std::move(html), std::move(heading.text), std::move(current)};
}

}  // namespace moecheck
