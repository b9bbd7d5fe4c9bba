#include <fmt/core.h>

#include <algorithm>

#include "reports/gate/known_scopes.h"
#include "reports/gate/rules.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

bool failed_before(const ResultPair& pair) { return pair.before != nullptr && pair.before->failed(); }

bool failed_the_same_way(const ResultPair& pair) {
  if (!failed_before(pair)) return false;
  KnownFailure entry = entry_for(*pair.before);
  if (!pair.same_model) entry.output_hash.clear();
  return pair.before->outcome.verdict() == pair.after->outcome.verdict() &&
         fails_as_described(entry, *pair.after);
}

bool grew(const ResultPair& pair) {
  return failed_before(pair) && has_grown(*pair.before->failure(), *pair.after->failure());
}

// An entry that gives no size would excuse an error of any, so then the baseline's sets the limit.
bool excuses(const KnownFailure& entry, const ResultPair& pair) {
  // That of a group's entry is its worst member's, which says little about the others.
  const bool has_size = !entry.culprit && (entry.max_error || entry.max_times_bound || entry.gain ||
                                           !entry.output_hash.empty());
  return fails_as_described(entry, *pair.after) &&
         (has_size || entry.culprit == Culprit::Intermittent || !grew(pair));
}

std::string history_of(const ResultPair& pair) {
  if (pair.before == nullptr) return "";
  if (failed_the_same_way(pair)) return ", as in the baseline, but it is not among the known failures";
  if (failed_before(pair))
    return grew(pair) ? ", and worse than in the baseline" : ", and not as in the baseline";
  return fmt::format(", and was '{}' in the baseline", name_of(pair.before->status()));
}

GateFinding new_failure(const ResultPair& pair, const KnownFailure* nearest) {
  const Result& result = *pair.after;
  GateFinding::Quotes quotes = failure_lines(result);
  quotes.emplace_back("device", result.device);
  if (nearest != nullptr) quotes.emplace_back("not the known", nearest->reason);
  quotes.emplace_back("as an entry", entry_json(entry_for(result)));
  return finding_on(result, GateFinding::Kind::NewFailure,
                    std::string(name_of(result.status())) + history_of(pair), std::move(quotes));
}

// How the results in an entry's scope came out.
struct EntryTally {
  int64_t excused = 0;
  int64_t unlike_baseline = 0;
  int64_t other_failures = 0;
  int64_t passes = 0;

  // Returns whether the entry excuses it.
  bool add(const KnownFailure& entry, const ResultPair& pair) {
    passes += pair.after->status() == Status::Pass ? 1 : 0;
    if (!pair.after->failed()) return false;
    const bool is_excused = excused < entry.max_failures.value_or(INT64_MAX) && excuses(entry, pair);
    ++(is_excused ? excused : other_failures);
    if (is_excused && pair.before != nullptr && !failed_the_same_way(pair)) ++unlike_baseline;
    return is_excused;
  }
};

// An entry that outlives its fault would excuse that fault's return.
void report_known(const StoredRun& run, const KnownFailure& entry, const EntryTally& tally,
                  GateReport& report) {
  GateFinding finding{.kind = GateFinding::Kind::KnownFailure,
                      .subject = entry.backend + (entry.case_words.empty() ? "" : "  " + entry.case_words),
                      .quotes = {{"reason", entry.reason}}};
  if (tally.excused > 0) {
    finding.what = counted(tally.excused, "failure");
    if (tally.unlike_baseline > 0)
      finding.what += fmt::format(", {} of them not as in the baseline", with_commas(tally.unlike_baseline));
  } else if (tally.passes > 0 && tally.other_failures == 0 && !is_fuzz(run)) {
    finding.kind = GateFinding::Kind::Fixed;
    finding.what = fmt::format(
        "a known failure, with {} that passed and none that failed: remove it if no other run needs it",
        counted(tally.passes, "result"));
  } else {
    return;
  }
  report.findings.push_back(std::move(finding));
}

}  // namespace

void compare_failures(const StoredRun& run, const Pairing& pairing, const GateRules& rules,
                      GateReport& report) {
  const std::vector<KnownFailure> known = rules.known.value_or(std::vector<KnownFailure>());
  const KnownScopes scopes(known);
  std::vector<EntryTally> tallies(known.size());
  std::vector<GateFinding> findings;
  for (const ResultPair& pair : pairing.pairs) {
    const Result& result = *pair.after;
    const std::vector<size_t> covering = scopes.covering(result);
    const size_t index = &pair - pairing.pairs.data();
    for (const size_t place : covering) {
      if (tallies[place].add(known[place], pair)) report.excused.try_emplace(index, known[place].reason);
    }
    if (result.status() == Status::Pass && failed_before(pair))
      findings.push_back(finding_on(result, GateFinding::Kind::Fixed, "it failed in the baseline"));
    if (!result.failed() || report.excused.contains(index)) continue;
    if (!rules.known && failed_the_same_way(pair)) {
      report.excused.try_emplace(index);
      findings.push_back(
          finding_on(result, GateFinding::Kind::OldFailure, std::string(name_of(result.status()))));
    } else {
      findings.push_back(new_failure(pair, covering.empty() ? nullptr : &known[covering.front()]));
    }
  }
  for (size_t place = 0; place < known.size(); ++place)
    report_known(run, known[place], tallies[place], report);
  std::ranges::move(findings, std::back_inserter(report.findings));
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
