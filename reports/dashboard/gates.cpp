#include "reports/dashboard/gates.h"

#include <algorithm>

#include "reports/gate/pairing.h"

namespace moecheck {
namespace {

bool shares_a_backend(const StoredRun& earlier, const StoredRun& later) {
  return earlier.backends.empty() || later.backends.empty() ||
         std::ranges::any_of(later.backends, [&](const BackendRecord& backend) {
           return std::ranges::count(earlier.backends, backend.name, &BackendRecord::name) > 0;
         });
}

// A run that has lost its GPU still answers to that GPU's baseline, which must then fail it.
bool is_on_other_accelerators(const StoredRun& earlier, const StoredRun& later) {
  const auto was_used = [&](const Device& device) {
    return device.accelerator && std::ranges::any_of(earlier.devices, [&](const Device& other) {
             return is_same_model(device, other);
           });
  };
  return std::ranges::any_of(later.devices, &Device::accelerator) &&
         std::ranges::none_of(later.devices, was_used);
}

bool shares_a_case(const StoredRun& earlier, const StoredRun& later) {
  std::set<std::string_view> lines;
  for (const Result& result : earlier.results) lines.insert(result.case_line);
  return std::ranges::any_of(later.results,
                             [&](const Result& result) { return lines.contains(result.case_line); });
}

// The baseline itself if nothing follows it, and nothing if a later baseline has taken its place.
std::optional<size_t> run_to_judge(const std::vector<StoredRun>& runs, size_t index, bool named) {
  const StoredRun& baseline = runs[index];
  const auto is_baseline_of_its_kind = [&](const StoredRun& run) {
    return run.accepted && run.kind == baseline.kind;
  };
  const bool judges_all = named && std::ranges::count_if(runs, is_baseline_of_its_kind) == 1;
  size_t newest = index;
  for (size_t later = index + 1; later < runs.size(); ++later) {
    if (judges_all ? runs[later].kind != baseline.kind : !repeats_run(baseline, runs[later])) continue;
    if (runs[later].accepted) return std::nullopt;
    newest = later;
  }
  return newest;
}

void add_known(const StoredRun& run, const GateReport& report, GateVerdicts& verdicts) {
  for (const auto& [index, reason] : report.excused) verdicts.known.try_emplace(&run.results[index], reason);
}

}  // namespace

bool repeats_run(const StoredRun& earlier, const StoredRun& later) {
  return earlier.kind == later.kind && earlier.suite == later.suite && shares_a_backend(earlier, later) &&
         !is_on_other_accelerators(earlier, later) &&
         (later.kind == "fuzz" || selection_of(earlier) == selection_of(later) ||
          shares_a_case(earlier, later));
}

GateVerdicts gate_newest_runs(const std::vector<StoredRun>& runs, const Standing& standing,
                              const GateRules& rules, bool named) {
  GateVerdicts verdicts;
  std::set<size_t> gated;
  for (size_t index = 0; index < runs.size(); ++index) {
    const std::optional<size_t> newest =
        runs[index].accepted ? run_to_judge(runs, index, named) : std::nullopt;
    if (!newest) continue;
    verdicts.gates.push_back({index, *newest, compare_runs(runs[index], runs[*newest], rules)});
    add_known(runs[*newest], verdicts.gates.back().report, verdicts);
    gated.insert(*newest);
  }
  for (const size_t index : standing.runs) {
    if (rules.known && !gated.contains(index))
      add_known(runs[index], judge_as_baseline(runs[index], rules), verdicts);
  }
  return verdicts;
}

}  // namespace moecheck
