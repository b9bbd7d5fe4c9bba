#include "harness/runs/across_cases.h"

#include <algorithm>
#include <set>

#include "harness/diagnose/groups.h"
#include "reference/core/names.h"
#include "reports/summary.h"

namespace moecheck {
namespace {

bool is_whole(const StoredRun& run) { return run.complete && run.shards == 0; }

void add_unmet_requirement(const StoredRun& run, const std::string& backend, const std::string& scheme,
                           std::vector<Unmet>& unmet) {
  int64_t conclusive = 0;
  int64_t refused = 0;
  int64_t partly_refused = 0;
  std::set<std::string> lost_checks;
  for (const Result& result : run.results) {
    if (result.backend != backend || result.scheme != scheme) continue;
    conclusive += result.outcome.is_conclusive() ? 1 : 0;
    // A layout belongs to a library, not to a scheme, so to lack one is no gap in the scheme. Nor is a
    // feature.
    const Unsupported* unsupported = result.outcome.unsupported();
    refused += unsupported != nullptr && !unsupported->opt_in && result.op != "layout" ? 1 : 0;
    partly_refused += std::ranges::any_of(result.missed_checks, &MissedCheck::refused) ? 1 : 0;
    for (const MissedCheck& missed : result.missed_checks) {
      if (missed.refused) lost_checks.insert(missed.check);
    }
  }
  if (refused > 0) {
    unmet.push_back({UnmetKind::RequiredRefused, backend, scheme, refused});
  } else if (conclusive == 0 && is_whole(run)) {
    unmet.push_back({UnmetKind::RequiredNotProved, backend, scheme});
  }
  if (partly_refused > 0) {
    unmet.push_back({UnmetKind::RequiredChecksLost, backend, scheme, partly_refused,
                     join({lost_checks.begin(), lost_checks.end()}, ", ")});
  }
}

// A name that stands for nothing but empty calls, as `--tokens 0` does, is answered when one returns.
void add_unchecked_names(const StoredRun& run, std::vector<Unmet>& unmet) {
  std::set<std::string_view> conclusive;
  std::set<std::string_view> passed;
  std::set<std::string_view> with_rows;
  for (const Result& result : run.results) {
    if (result.outcome.is_conclusive()) conclusive.insert(result.answers.begin(), result.answers.end());
    if (result.status() == Status::Pass) passed.insert(result.answers.begin(), result.answers.end());
    if (result.rows > 0) with_rows.insert(result.answers.begin(), result.answers.end());
  }
  for (const std::string& name : run.named) {
    if (!conclusive.contains(name) && (!passed.contains(name) || with_rows.contains(name)))
      unmet.push_back({.kind = UnmetKind::NeverChecked, .subject = name});
  }
}

// Which of a shard's results get the blame depends on the other shards, but that some will does not.
void add_quantizer_conflicts(const StoredRun& shard, std::vector<Unmet>& unmet) {
  OneQuantizerRule rule;
  for (Result result : shard.results) {
    if (result.status() != Status::Pass) continue;
    rule.apply(result);
    const Unmet conflict{UnmetKind::MixedQuantizers, subject_of(result), result.scheme};
    if (result.failed() && std::ranges::count(unmet, conflict) == 0) unmet.push_back(conflict);
  }
}

// Once for each backend and tactic, since no probe follows the first that breaks it.
void add_broken_probes(const StoredRun& run, std::vector<Unmet>& unmet) {
  std::set<std::string> seen;
  for (const Result& result : run.results) {
    if (result.identified && result.identified->broke && seen.insert(subject_of(result)).second)
      unmet.push_back({.kind = UnmetKind::BrokeOnProbe,
                       .backend = subject_of(result),
                       .detail = result.identified->problem});
  }
}

}  // namespace

void OneQuantizerRule::apply(Result& result) {
  if (result.status() != Status::Pass || !result.open_fit || result.quantizers.empty()) return;
  const OpenFit& open = *result.open_fit;
  const auto [entry, is_first] = fits_.try_emplace(
      {result.backend, result.tactic, result.implementation, result.op, result.scheme, open.static_scale},
      Fit{result.quantizers});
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
  result.measurement.reset();
  result.outcome = Failed{{.kind = FailureKind::MixedQuantizers,
                           .cause = cause::MixedQuantizers{result.quantizers, so_far.names},
                           .verdict = result.outcome.passed()->verdict,
                           .replay = {open.command + common.witnesses}},
                          result.outcome.evidence()};
}

std::vector<Unmet> unmet_across_cases(const StoredRun& run) {
  std::vector<Unmet> unmet;
  for (const BackendRecord& backend : run.backends) {
    if (!backend.problem.empty()) continue;
    for (const std::string& scheme : run.required) add_unmet_requirement(run, backend.name, scheme, unmet);
  }
  add_broken_probes(run, unmet);
  if (is_whole(run)) add_unchecked_names(run, unmet);
  if (run.shards > 0) add_quantizer_conflicts(run, unmet);
  return unmet;
}

void conclude(StoredRun& run) {
  std::ranges::stable_sort(run.results, {}, &Result::order);
  std::ranges::move(unmet_across_cases(run), std::back_inserter(run.unmet));
  group_failures(run, is_whole(run));
  if (!is_whole(run)) return;
  for (Result& result : run.results) result.open_fit.reset();
}

ExitCode exit_code_of(const StoredRun& run) {
  const auto count_unmet = [&](UnmetKind kind) { return std::ranges::count(run.unmet, kind, &Unmet::kind); };
  if (count_failures(run) > 0 || !run.complete) return ExitCode::Failed;
  if (count_unmet(UnmetKind::NotStarted) > 0) return ExitCode::NothingChecked;
  if (count_unmet(UnmetKind::NeverChecked) < std::ssize(run.unmet)) return ExitCode::Failed;
  return run.unmet.empty() && count_proofs(run) > 0 ? ExitCode::Passed : ExitCode::NothingChecked;
}

}  // namespace moecheck
