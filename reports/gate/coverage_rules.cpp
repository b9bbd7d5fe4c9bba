#include <fmt/core.h>

#include <algorithm>

#include "reports/gate/rules.h"
#include "reports/text.h"

namespace moecheck {
namespace {

// A bound rests a little on the outputs, which need not repeat.
constexpr double kMostBoundGrowth = 1.25;
// A fuzz run that stops by the clock gets through more cases on some nights than on others.
constexpr int64_t kMostFuzzShrinkage = 10;

int strength_of(std::optional<Verdict> verdict) {
  if (!verdict) return 0;
  switch (*verdict) {
    case Verdict::BitExact:
    case Verdict::Lattice:
    case Verdict::Probe:
      return 3;
    case Verdict::Bounded:
    case Verdict::ValidSet:
      return 2;
    case Verdict::Property:
      break;
  }
  return 1;
}

std::string verdict_name(std::optional<Verdict> verdict) {
  return std::string(verdict ? name_of(*verdict) : "none");
}

std::string missing_from(const std::vector<std::string>& have, const std::vector<std::string>& wanted) {
  std::string missing;
  for (const std::string& item : wanted) {
    if (std::ranges::count(have, item) == 0) missing += (missing.empty() ? "" : ", ") + item;
  }
  return missing;
}

std::string lost_checks(const Result& before, const Result& after) {
  std::vector<std::string> checks = after.checks;
  if (std::ranges::count(checks, "deterministic") > 0)
    checks.emplace_back("rerun");  // the same, but stricter
  return missing_from(checks, before.checks);
}

// A kernel that does not promise the same bits may take another order on another night, and then fit no
// profile.
Outcome dependable_outcome(const Result& result) {
  const std::optional<Identified>& found = result.identified;
  if (result.deterministic || result.failed() || !found || found->profile.empty()) return result.outcome;
  Evidence evidence = result.outcome.evidence();
  evidence.bound_width = found->bound_before;
  return Passed(Verdict::Bounded, evidence);
}

void compare_strength(const ResultPair& pair, GateReport& report) {
  const Result& before = *pair.before;
  const Result& after = *pair.after;
  const Outcome earlier = dependable_outcome(before);
  const Evidence then = earlier.evidence();
  const Evidence now = after.outcome.evidence();
  std::string what;
  const auto add = [&](const std::string& text) { what += (what.empty() ? "" : "; ") + text; };
  GateFinding::Quotes quotes = changes_in(pair);
  if (strength_of(after.outcome.verdict()) < strength_of(earlier.verdict()))
    add(fmt::format("the verdict was {}, and is {}", verdict_name(earlier.verdict()),
                    verdict_name(after.outcome.verdict())));
  if (now.rows < then.rows)
    add(fmt::format("{} compared, down from {}", counted(now.rows, "row"), with_commas(then.rows)));
  if (then.bound_width && now.bound_width && *now.bound_width > kMostBoundGrowth * *then.bound_width)
    add(fmt::format("the bound widened from {:.3g}% to {:.3g}%", 100 * *then.bound_width,
                    100 * *now.bound_width));
  if (before.deterministic && !after.deterministic) add("it no longer claims to be deterministic");
  if (const std::string checks = lost_checks(before, after); !checks.empty()) {
    add("fewer checks applied");
    quotes.emplace_back("not applied", checks);
  }
  if (const std::string declared = missing_from(before.declared, after.declared); !declared.empty()) {
    add("it declares further arithmetic");
    quotes.emplace_back("now declared", declared);
  }
  if (!what.empty())
    report.findings.push_back(finding_on(after, GateFinding::Kind::WeakerCheck, what, std::move(quotes)));
}

GateFinding lost_device(const StoredRun& run, const LostDevice& lost, int64_t left = 0) {
  GateFinding finding{GateFinding::Kind::LostCoverage, lost.backend + " on " + lost.device,
                      fmt::format("the baseline checked {}, and the run has {}",
                                  counted(lost.checked, "result"), left == 0 ? "none" : with_commas(left))};
  const auto record = std::ranges::find(run.backends, lost.backend, &BackendRecord::name);
  if (record != run.backends.end() && !record->problem.empty())
    finding.quotes.emplace_back("it did not start", record->problem);
  return finding;
}

int64_t count_checked(const StoredRun& run, const std::string& backend, const Device& device) {
  return std::ranges::count_if(run.results, [&](const Result& result) {
    return result.outcome.is_conclusive() && result.backend == backend && result.device == device.name;
  });
}

// A fuzz run need not repeat any case, but each backend must still check a fair number.
void require_some_fuzzing(const StoredRun& baseline, const StoredRun& run, const Pairing& pairing,
                          GateReport& report) {
  for (const DevicePair& pair : pairing.devices) {
    const int64_t before = count_checked(baseline, pair.backend, pair.before);
    const int64_t now = count_checked(run, pair.backend, pair.after);
    if (now * kMostFuzzShrinkage < before)
      report.findings.push_back(lost_device(run, {pair.backend, pair.before.name, before}, now));
  }
}

}  // namespace

void compare_coverage(const StoredRun& baseline, const StoredRun& run, const Pairing& pairing,
                      GateReport& report) {
  for (const ResultPair& pair : pairing.pairs) {
    if (both_passed(pair)) compare_strength(pair, report);
    if (is_fuzz(run) || pair.before == nullptr || !was_checked(*pair.before) || was_checked(*pair.after))
      continue;
    if (pair.after->outcome.evidence().is_too_loose() &&
        dependable_outcome(*pair.before).evidence().is_too_loose() && pair.before->identified)
      continue;
    report.findings.push_back(
        finding_on(*pair.after, GateFinding::Kind::LostCoverage,
                   fmt::format("{}, and was '{}' in the baseline", name_of(pair.after->status()),
                               name_of(pair.before->status())),
                   {{"reason", pair.after->message()}}));
  }
  // Part of a run cannot pass anyway, and what it has not reached has not vanished.
  if (!run.complete || is_lone_shard(run)) return;
  for (const LostDevice& lost : pairing.lost_devices) {
    // Against another kind of baseline, a fuzz run answers only for the backends that it tried.
    if (is_fuzz(baseline) == is_fuzz(run) ||
        std::ranges::count(run.backends, lost.backend, &BackendRecord::name) > 0)
      report.findings.push_back(lost_device(run, lost));
  }
  if (is_fuzz(run)) require_some_fuzzing(baseline, run, pairing, report);
  if (is_fuzz(baseline) || is_fuzz(run)) return;
  for (const Result* result : pairing.lost)
    report.findings.push_back(finding_on(*result, GateFinding::Kind::LostCoverage, "it vanished"));
}

}  // namespace moecheck
