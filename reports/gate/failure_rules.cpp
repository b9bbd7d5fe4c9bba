#include <fmt/core.h>

#include <algorithm>

#include "reports/gate/rules.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

bool explains(const KnownFailure& entry, const Result& result) {
  return is_failure(result.status) && is_in_scope(entry, result) && fails_as_described(entry, result);
}

bool failed_the_same_way(const ResultPair& pair) {
  if (pair.before == nullptr || !is_failure(pair.before->status)) return false;
  KnownFailure entry = entry_for(*pair.before);
  if (!pair.same_model) entry.output_hash.clear();
  return pair.before->verdict == pair.after->verdict && fails_as_described(entry, *pair.after);
}

std::string history_of(const ResultPair& pair) {
  if (pair.before == nullptr) return "";
  if (failed_the_same_way(pair)) return ", as in the baseline, but it is not among the known failures";
  if (is_failure(pair.before->status)) return ", and not as in the baseline";
  return fmt::format(", and was '{}' in the baseline", name_of(pair.before->status));
}

GateFinding new_failure(const ResultPair& pair, const std::vector<KnownFailure>& known) {
  const Result& result = *pair.after;
  GateFinding::Quotes quotes = failure_lines(result);
  quotes.emplace_back("device", result.device);
  const auto near =
      std::ranges::find_if(known, [&](const KnownFailure& entry) { return is_in_scope(entry, result); });
  if (near != known.end()) quotes.emplace_back("not the known", near->reason);
  quotes.emplace_back("as an entry", entry_json(entry_for(result)));
  return finding_on(result, GateFinding::Kind::NewFailure,
                    std::string(name_of(result.status)) + history_of(pair), std::move(quotes));
}

// An entry that outlives its fault would excuse that fault's return.
void report_known(const Run& run, const Pairing& pairing, const KnownFailure& entry, GateReport& report) {
  int64_t failures = 0;
  int64_t unlike_baseline = 0;
  int64_t other_failures = 0;
  int64_t passes = 0;
  for (const ResultPair& pair : pairing.pairs) {
    const Result& result = *pair.after;
    if (!is_in_scope(entry, result)) continue;
    passes += result.status == Status::Pass ? 1 : 0;
    if (is_failure(result.status)) ++(fails_as_described(entry, result) ? failures : other_failures);
    if (explains(entry, result) && pair.before != nullptr && !failed_the_same_way(pair)) ++unlike_baseline;
  }
  GateFinding finding{.kind = GateFinding::Kind::KnownFailure,
                      .subject = entry.backend + (entry.case_words.empty() ? "" : "  " + entry.case_words),
                      .quotes = {{"reason", entry.reason}}};
  if (failures > 0) {
    finding.what = counted(failures, "failure");
    if (unlike_baseline > 0)
      finding.what += fmt::format(", {} of them not as in the baseline", with_commas(unlike_baseline));
  } else if (passes > 0 && other_failures == 0 && !is_fuzz(run)) {
    finding.kind = GateFinding::Kind::Fixed;
    finding.what = fmt::format(
        "a known failure, with {} that passed and none that failed: remove it if no other run needs it",
        counted(passes, "result"));
  } else {
    return;
  }
  report.findings.push_back(std::move(finding));
}

}  // namespace

void compare_failures(const Run& run, const Pairing& pairing, const GateRules& rules, GateReport& report) {
  const std::vector<KnownFailure> known = rules.known.value_or(std::vector<KnownFailure>());
  for (const KnownFailure& entry : known) report_known(run, pairing, entry, report);
  for (const ResultPair& pair : pairing.pairs) {
    const Result& result = *pair.after;
    if (result.status == Status::Pass && pair.before != nullptr && is_failure(pair.before->status))
      report.findings.push_back(finding_on(result, GateFinding::Kind::Fixed, "it failed in the baseline"));
    if (!is_failure(result.status) ||
        std::ranges::any_of(known, [&](const KnownFailure& entry) { return explains(entry, result); }))
      continue;
    report.findings.push_back(
        !rules.known && failed_the_same_way(pair)
            ? finding_on(result, GateFinding::Kind::OldFailure, std::string(name_of(result.status)))
            : new_failure(pair, known));
  }
}

void compare_bits(const Pairing& pairing, GateReport& report) {
  int64_t compared = 0;
  for (const ResultPair& pair : pairing.pairs) {
    if (!both_passed(pair) || !pair.same_model || !pair.before->deterministic || !pair.after->deterministic ||
        pair.before->output_hash.empty())
      continue;
    ++compared;
    if (pair.before->output_hash == pair.after->output_hash) continue;
    GateFinding::Quotes quotes = changes_in(pair);
    quotes.emplace_back("output_hash", from_to(pair.before->output_hash, pair.after->output_hash));
    report.findings.push_back(finding_on(*pair.after, GateFinding::Kind::ChangedBits,
                                         "it still passes, with other bits", std::move(quotes)));
  }
  if (compared > 0) report.scope.push_back(fmt::format("Bits compared: {}.", counted(compared, "result")));
}

}  // namespace moecheck
