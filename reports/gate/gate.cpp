#include "reports/gate/gate.h"

#include <fmt/core.h>

#include <algorithm>

#include "reports/gate/rules.h"
#include "reports/roofline.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

void require_whole(const StoredRun& run, std::string_view role, GateReport& report) {
  const auto obstacle = [&](const std::string& what) {
    report.findings.push_back(
        {.kind = GateFinding::Kind::Obstacle, .what = fmt::format("the {} {}", role, what)});
  };
  if (!run.complete) obstacle("is incomplete: it was cut short, or is still under way");
  if (is_lone_shard(run)) obstacle(fmt::format("is only one of {} shards: merge them first", run.shards));
  if (count_proofs(run) == 0)
    obstacle(count_failures(run) == 0 ? "checked nothing" : "has no case that passed");
}

// Such a time fails its own run, unless an earlier release measured it.
void refuse_impossible_times(const StoredRun& run, GateReport& report) {
  for (const Result& result : run.results) {
    const auto device = std::ranges::find(run.devices, result.device, &Device::name);
    if (result.measurement && device != run.devices.end() &&
        undercut_floor_us(*device, *result.measurement)) {
      report.findings.push_back(finding_on(result, GateFinding::Kind::RefusedTiming,
                                           "the run's time is far under the device's floor"));
    }
  }
}

// What can be said without a baseline.
GateReport judge_alone(const StoredRun& run, const Pairing& pairing, const GateRules& rules) {
  GateReport report{.runs = {{"run", description_of(run)}}, .scope = {"In the run: " + headline(run) + "."}};
  require_whole(run, "run", report);
  for (const BackendRecord& backend : run.backends) {
    if (std::ranges::none_of(run.results, [&](const Result& result) {
          return result.backend == backend.name && result.outcome.is_conclusive();
        }))
      report.runs.emplace_back("checked nothing",
                               backend.name + (backend.problem.empty() ? "" : ": ") + backend.problem);
  }
  for (const Unmet& unmet : run.unmet)
    report.findings.push_back({.kind = GateFinding::Kind::Unmet, .subject = unmet_text(unmet)});
  compare_failures(run, pairing, rules, report);
  refuse_impossible_times(run, report);
  return report;
}

void state_overlap(const StoredRun& baseline, const StoredRun& run, const Pairing& pairing,
                   GateReport& report) {
  const int64_t shared = std::ranges::count_if(pairing.pairs, [](const ResultPair& pair) {
    return pair.before != nullptr && was_checked(*pair.before) && was_checked(*pair.after);
  });
  const int64_t added = std::ranges::count_if(run.results, was_checked) - shared;
  report.scope.push_back(fmt::format("Checked in both: {}. Only in the run: {}.", counted(shared, "result"),
                                     with_commas(added)));
  if (is_fuzz(run)) {
    report.scope.emplace_back("A fuzz run draws its cases, so it need not have the baseline's.");
    if (std::ranges::any_of(baseline.results,
                            [](const Result& result) { return result.measurement.has_value(); }))
      report.findings.push_back({.kind = GateFinding::Kind::RefusedTiming,
                                 .what = "the baseline has times, and a fuzz run has none"});
  } else if (is_fuzz(baseline)) {
    report.findings.push_back({.kind = GateFinding::Kind::Obstacle,
                               .what = "the baseline is a fuzz run, which holds no other run to its cases"});
  }
}

}  // namespace

std::string description_of(const StoredRun& run) {
  std::string text;
  for (const std::string& part : {run.label, run.kind, run.suite, run.started, run.host}) {
    if (!part.empty()) text += (text.empty() ? "" : ", ") + part;
  }
  return text;
}

GateReport compare_runs(const StoredRun& baseline, const StoredRun& run, const GateRules& rules) {
  const Pairing pairing = pair_results(baseline, run);
  GateReport report = judge_alone(run, pairing, rules);
  report.runs.insert(report.runs.begin(), {"baseline", description_of(baseline)});
  require_whole(baseline, "baseline", report);
  state_overlap(baseline, run, pairing, report);
  compare_coverage(baseline, run, pairing, report);
  compare_bits(pairing, report);
  compare_speed(pairing, rules.slowdown, report);
  compare_setups(baseline, run, pairing, report);
  return report;
}

GateReport judge_as_baseline(const StoredRun& run, const GateRules& rules) {
  GateReport report = judge_alone(run, pair_results({}, run), rules);
  for (const Result& result : run.results) {
    const std::string flaw = result.measurement ? unfit_to_compare(*result.measurement) : "";
    if (!flaw.empty())
      report.findings.push_back(finding_on(result, GateFinding::Kind::RefusedTiming, "the run " + flaw));
  }
  return report;
}

}  // namespace moecheck
