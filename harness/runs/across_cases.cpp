#include "harness/runs/across_cases.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "reference/core/names.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

bool is_whole(const Run& run) { return run.complete && run.shards == 0; }

void add_unmet_requirements(const Run& run, const std::string& backend, std::vector<std::string>& unmet) {
  for (const std::string& scheme : run.required) {
    std::map<Status, int64_t> counts;
    for (const Result& result : run.results) {
      // A layout belongs to a library, not to a scheme, so to lack one is no gap in the scheme.
      if (result.op == "layout" && result.status == Status::Unsupported) continue;
      if (result.backend == backend && result.scheme == scheme)
        ++counts[is_failure(result.status) ? Status::Pass : result.status];
    }
    if (counts[Status::Unsupported] > 0) {
      unmet.push_back(fmt::format("{} is required, and {} did not take {}", scheme, backend,
                                  counted(counts[Status::Unsupported], "case")));
    } else if (counts[Status::Pass] == 0 && is_whole(run)) {
      unmet.push_back(fmt::format("{} is required, and no case of it ran on {}", scheme, backend));
    }
  }
}

// Which of a shard's results get the blame depends on the other shards, but that some will does not.
void add_quantizer_conflicts(const Run& shard, std::vector<std::string>& unmet) {
  OneQuantizerRule rule;
  std::set<std::string> conflicts;
  for (Result result : shard.results) {
    if (result.status != Status::Pass) continue;
    rule.apply(result);
    if (result.status != Status::Pass)
      conflicts.insert(
          fmt::format("no one quantizer fits all of {}'s {} cases", subject_of(result), result.scheme));
  }
  unmet.insert(unmet.end(), conflicts.begin(), conflicts.end());
}

}  // namespace

void OneQuantizerRule::apply(Result& result) {
  if (result.status != Status::Pass || !result.open_fit) return;
  const OpenFit& open = *result.open_fit;
  const auto [entry, is_first] = fits_.try_emplace(
      {result.backend, result.tactic, result.op, result.scheme, open.static_scale}, Fit{result.quantizers});
  Fit& so_far = entry->second;
  Fit common = so_far;
  const size_t ruled_out = std::erase_if(common.names, [&](const std::string& name) {
    return std::ranges::count(result.quantizers, name) == 0;
  });
  if (is_first || ruled_out > 0) common.witnesses += " " + open.arguments;
  if (!common.names.empty()) {
    so_far = std::move(common);
    return;
  }
  result.status = Status::Fail;
  result.measurement.reset();
  result.message = fmt::format(
      "no one quantizer fits all its cases: this one fits {}, and those before it {}; if that is "
      "by design, declare x_quant and act_quant for each case",
      join(result.quantizers, ", "), join(so_far.names, ", "));
  result.diagnosis = Diagnosis{.replay = open.command + common.witnesses};
}

std::vector<std::string> unmet_across_cases(const Run& run) {
  std::vector<std::string> unmet;
  for (const BackendRecord& backend : run.backends) {
    if (backend.problem.empty()) add_unmet_requirements(run, backend.name, unmet);
  }
  if (run.shards > 0) add_quantizer_conflicts(run, unmet);
  return unmet;
}

std::string could_not_start(const std::string& backend) { return backend + " could not start"; }

void conclude(Run& run) {
  std::ranges::stable_sort(run.results, {}, &Result::order);
  std::ranges::move(unmet_across_cases(run), std::back_inserter(run.unmet));
  if (!is_whole(run)) return;
  for (Result& result : run.results) result.open_fit.reset();
}

ExitCode exit_code_of(const Run& run) {
  const auto is_missed = [&](const BackendRecord& backend) {
    return std::ranges::count(run.unmet, could_not_start(backend.name)) > 0;
  };
  if (count_failures(run) > 0 || !run.complete) return ExitCode::Failed;
  if (std::ranges::any_of(run.backends, is_missed)) return ExitCode::NothingChecked;
  if (!run.unmet.empty()) return ExitCode::Failed;
  return count_status(run, Status::Pass) == 0 ? ExitCode::NothingChecked : ExitCode::Passed;
}

}  // namespace moecheck
