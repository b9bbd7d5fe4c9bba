#include "harness/cli/gate.h"

#include <fmt/core.h>

#include <algorithm>

#include "cases/files/atomic_file.h"
#include "harness/store/baseline_file.h"
#include "harness/store/run_file.h"
#include "reference/core/error.h"
#include "reports/gate/gate.h"
#include "reports/gate/gate_text.h"
#include "reports/text.h"

namespace moecheck {
namespace {

ExitCode publish_gate(const GateReport& report, const GateOptions& options) {
  fmt::print("{}", gate_text(report, options.verbose));
  if (!options.markdown.empty()) write_file_atomically(options.markdown, gate_markdown(report));
  if (report.accepted || report.outcome() == GateOutcome::Passed) return ExitCode::Passed;
  return report.outcome() == GateOutcome::Failed ? ExitCode::Failed : ExitCode::NothingChecked;
}

// The dashboard holds later times to a run that has this mark, as the gate does.
StoredRun with_mark(StoredRun run) {
  run.accepted = true;
  return run;
}

ExitCode accept_run(const std::optional<StoredRun>& baseline, const StoredRun& run, const GateRules& rules,
                    const GateOptions& options) {
  const std::filesystem::path file = results_file_of(options.baseline);
  if (baseline && !baseline->kind.empty() && !run.kind.empty() && baseline->kind != run.kind) {
    refuse("{} is from '{}' and the run from '{}', so it cannot take its place; keep a baseline for each",
           file.string(), baseline->kind, run.kind);
  }
  GateReport report = judge_as_baseline(run, rules);
  if (report.outcome() != GateOutcome::Passed) {
    report.scope.emplace_back(
        "Nothing was accepted. A baseline must be whole, have times that can be compared, and fail only as "
        "the known failures say.");
    return publish_gate(report, options);
  }
  if (baseline) report = compare_runs(*baseline, run, rules);
  if (!options.accept_losses &&
      std::ranges::count(report.findings, GateFinding::Kind::LostCoverage, &GateFinding::kind) > 0) {
    report.scope.emplace_back(
        "Nothing was accepted, since later runs would no longer be held to what this one did not check. If "
        "that is meant, add --accept-losses.");
    return publish_gate(report, options);
  }
  report.accepted = true;
  const StoredRun marked = with_mark(run);
  if (baseline != marked) {
    if (const auto kept = replace_baseline(file, marked))
      fmt::print("The earlier baseline is now in {}\n", plain_text(kept->string()));
  }
  return publish_gate(report, options);
}

ExitCode judge_run(const GateOptions& options) {
  if (options.baseline.empty() || options.run.empty()) refuse("gate needs two paths, and one is empty");
  const GateRules rules = gate_rules(options.rules);
  const StoredRun run = read_run(options.run);
  std::error_code unreadable;
  const bool has_baseline = exists(results_file_of(options.baseline), unreadable) || unreadable;
  if (!has_baseline && !options.accept)
    refuse("there is no baseline at {}; --accept makes this run the first", options.baseline);
  const std::optional<StoredRun> baseline =
      has_baseline ? std::optional(read_run(options.baseline)) : std::nullopt;
  if (options.accept) return accept_run(baseline, run, rules, options);
  GateReport report = compare_runs(*baseline, run, rules);
  if (with_mark(*baseline) == with_mark(run)) report.scope.emplace_back("The baseline is this very run.");
  return publish_gate(report, options);
}

}  // namespace

ExitCode run_gate(const GateOptions& options) {
  if (options.markdown.empty()) return judge_run(options);
  prepare_markdown_file(options.markdown, {options.baseline, options.run, options.rules.known});
  try {
    return judge_run(options);
  } catch (const InputError& error) {
    // Without this, an earlier gate's summary would be posted as this one's.
    const GateFinding cause{GateFinding::Kind::Obstacle, error.what(), "the gate could not run"};
    write_file_atomically(options.markdown, gate_markdown({.findings = {cause}}));
    throw;
  }
}

}  // namespace moecheck
