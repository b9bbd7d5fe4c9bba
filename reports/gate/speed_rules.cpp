#include <fmt/core.h>

#include <algorithm>

#include "reports/gate/rules.h"
#include "reports/text.h"

namespace moecheck {
namespace {

bool has_a_time(const ResultPair& pair) {
  return both_passed(pair) && (pair.before->measurement || pair.after->measurement);
}

TimeChange change_of(const ResultPair& pair, int64_t points, const SlowdownRule& rule) {
  if (!pair.after->measurement) return {.refusal = "the run has no time for it"};
  if (!pair.before->measurement) return {.refusal = "the baseline has no time for it"};
  if (!pair.same_model) return {.refusal = "the two devices differ"};
  return compare_times(*pair.before->measurement, *pair.after->measurement, points, rule);
}

// Other clocks are no ground to refuse: under a power cap they follow from what the kernel does.
std::string clock_changes(const Measurement& before, const Measurement& after) {
  std::string text;
  for (const auto& [name, mhz] : {std::pair("clock", &Measurement::clock_mhz),
                                  std::pair("memory clock", &Measurement::memory_clock_mhz)}) {
    if (before.*mhz > 0 && after.*mhz > 0 && before.*mhz != after.*mhz)
      text += fmt::format("; the {} went from {:.0f} to {:.0f} MHz", name, before.*mhz, after.*mhz);
  }
  return text;
}

GateFinding::Quotes stage_changes(const Measurement& before, const Measurement& after) {
  GateFinding::Quotes quotes;
  for (const StageTime& now : after.stages) {
    const auto then = std::ranges::find(before.stages, now.stage, &StageTime::stage);
    if (then != before.stages.end())
      quotes.emplace_back("stage",
                          fmt::format("{}: {:.1f} -> {:.1f} µs", now.stage, then->median_us, now.median_us));
  }
  return quotes;
}

GateFinding time_finding(const ResultPair& pair, const TimeChange& change, double least) {
  const Measurement& before = *pair.before->measurement;
  const Measurement& after = *pair.after->measurement;
  GateFinding finding = finding_on(
      *pair.after, GateFinding::Kind::Speedup,
      fmt::format("{:+.1f}%, from {:.1f} to {:.1f} µs", 100 * (change.after_us / change.before_us - 1),
                  change.before_us, change.after_us),
      changes_in(pair));
  if (change.kind == TimeChange::Kind::Unsure) {
    finding.kind = GateFinding::Kind::PossibleSlowdown;
    finding.what += fmt::format("; it would be significant from {:+.1f}%", 100 * least);
  } else if (change.kind == TimeChange::Kind::Slower) {
    finding.kind = GateFinding::Kind::Slowdown;
    std::ranges::copy(stage_changes(before, after), std::back_inserter(finding.quotes));
  }
  finding.what += clock_changes(before, after);
  return finding;
}

}  // namespace

void compare_speed(const Pairing& pairing, const SlowdownRule& rule, GateReport& report) {
  const int64_t points = std::ranges::count_if(pairing.pairs, has_a_time);
  std::vector<double> limits;
  std::vector<std::pair<double, GateFinding>> by_size;
  for (const ResultPair& pair : pairing.pairs) {
    if (!has_a_time(pair)) continue;
    const TimeChange change = change_of(pair, points, rule);
    if (change.kind == TimeChange::Kind::Refused) {
      report.findings.push_back(finding_on(*pair.after, GateFinding::Kind::RefusedTiming, change.refusal));
      continue;
    }
    limits.push_back(least_slowdown(*pair.before->measurement, *pair.after->measurement, points, rule));
    if (change.kind == TimeChange::Kind::Same) continue;
    const double ratio = change.after_us / change.before_us;
    by_size.emplace_back(-std::max(ratio, 1 / ratio), time_finding(pair, change, limits.back()));
  }
  // A summary may have room for only the first few.
  std::ranges::stable_sort(by_size, {}, &std::pair<double, GateFinding>::first);
  for (auto& [size, finding] : by_size) report.findings.push_back(std::move(finding));
  if (limits.empty()) return;
  std::ranges::sort(limits);
  report.scope.push_back(
      fmt::format("Times compared: {}, with a threshold of {:g}%. A slowdown counts from {:.1f}% at the "
                  "median point, and from {:.1f}% at the noisiest.",
                  counted(std::ssize(limits), "point"), 100 * rule.threshold, 100 * limits[limits.size() / 2],
                  100 * limits.back()));
}

}  // namespace moecheck
