#include "reports/gate/known_failure.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "json/tree.h"
#include "reports/gate/names.h"

namespace moecheck {
namespace {

bool fits_if_given(const std::string& pattern, const std::string& text) {
  return pattern.empty() || fits_wildcards(pattern, text);
}

template <typename T>
bool is_listed_if_any(const std::vector<T>& listed, const T& value) {
  return listed.empty() || std::ranges::count(listed, value) > 0;
}

bool fits_pattern(const PatternLimit& limit, const ErrorPattern& pattern) {
  auto next = limit.numbers.begin();
  for (const int64_t number : pattern.numbers) {
    if (next != limit.numbers.end() && *next == number) ++next;
  }
  return next == limit.numbers.end() && std::ranges::count(limit.kinds, pattern.kind) > 0;
}

bool fits_patterns(const KnownFailure& entry, const Failure& failure) {
  const auto is_shown = [&](const PatternLimit& limit) {
    return std::ranges::any_of(failure.patterns,
                               [&](const auto& shown) { return fits_pattern(limit, shown); });
  };
  return std::ranges::all_of(entry.patterns, is_shown) &&
         (entry.other_patterns || failure.patterns.size() == entry.patterns.size());
}

bool fits_place(const KnownFailure& entry, const Failure& failure) {
  const ErrorPlace place = failure.place.value_or(ErrorPlace{});
  const auto lies_in = [](const IndexSet& set, const std::optional<Span<int64_t>>& span) {
    return !span || (set.count > 0 && span->low <= set.first && set.last <= span->high);
  };
  return (!entry.max_wrong || (failure.place && place.wrong <= *entry.max_wrong)) &&
         lies_in(place.rows, entry.rows) && lies_in(place.experts, entry.experts) &&
         lies_in(place.columns, entry.columns);
}

bool fits_size(const KnownFailure& entry, const ErrorSize& size) {
  const auto is_within = [&](const std::optional<double>& value, const std::optional<double>& limit) {
    return !limit || (!size.not_finite && value.value_or(0) <= *limit);
  };
  return (size.within_bound || !entry.within_bound) && is_within(size.relative, entry.max_error) &&
         is_within(size.times_bound, entry.max_times_bound) &&
         (!entry.gain || !size.gain || (entry.gain->low <= *size.gain && *size.gain <= entry.gain->high));
}

std::string with_wild_numbers(const std::string& error) {
  std::string pattern;
  for (const char c : error) {
    const bool is_digit = c >= '0' && c <= '9';
    if (!is_digit || !pattern.ends_with('*')) pattern += is_digit ? '*' : c;
  }
  return pattern;
}

void limit_to_size(KnownFailure& entry, const ErrorSize& size) {
  if (size.relative) {
    entry.max_error = kMostErrorGrowth * *size.relative;
  } else if (size.times_bound && !size.not_finite) {
    entry.max_times_bound = kMostErrorGrowth * *size.times_bound;
  }
  entry.within_bound = size.within_bound;
  if (size.gain && !size.relative) entry.gain = gains_near(*size.gain);
}

}  // namespace

bool fails_as_described(const KnownFailure& entry, const Result& result) {
  if (result.status() != entry.status) return false;
  const Failure& failure = *result.failure();
  const bool has_scheme =
      entry.schemes.empty() || std::ranges::any_of(entry.schemes, [&](const std::string& scheme) {
        return folded_name(scheme) == folded_name(result.scheme);
      });
  const bool has_culprit = !entry.culprit || (entry.culprit == failure.culprit &&
                                              (!entry.kinds.empty() || is_about_values(failure.kind)));
  return has_scheme && has_culprit && is_listed_if_any(entry.kinds, failure.kind) &&
         entry.verdict.value_or(failure.verdict) == failure.verdict &&
         entry.property.value_or(failure.property) == failure.property &&
         fits_wildcards(entry.stage, failure.stage) && fits_if_given(entry.tensor, failure.tensor) &&
         (fits_if_given(entry.error, failure.error) ||
          fits_wildcards(entry.error, failure.error + failure.output)) &&
         fits_if_given(entry.output, failure.output) && fits_patterns(entry, failure) &&
         is_listed_if_any(entry.faults, failure.known_fault.value_or(KnownFault{}).name) &&
         fits_if_given(entry.output_hash, result.output_hash) && fits_place(entry, failure) &&
         fits_size(entry, failure.size);
}

bool describes_a_fault(const KnownFailure& entry) {
  const std::string texts = entry.error + entry.output + entry.output_hash + entry.property.value_or("");
  const bool is_particular =
      !entry.kinds.empty() && std::ranges::count(entry.kinds, FailureKind::WrongValues) +
                                      std::ranges::count(entry.kinds, FailureKind::Error) ==
                                  0;
  return is_particular || entry.max_failures ||
         entry.culprit.value_or(Culprit::Unknown) != Culprit::Unknown ||
         texts.find_first_not_of("* ") != std::string::npos || !entry.patterns.empty() ||
         !entry.faults.empty() || entry.max_wrong || entry.rows || entry.experts || entry.columns ||
         entry.max_error || entry.max_times_bound || entry.gain || entry.within_bound;
}

bool has_grown(const Failure& before, const Failure& after) {
  KnownFailure limits;
  limit_to_size(limits, before.size);
  const bool spread =
      before.place && after.place && after.place->wrong > kMostCountGrowth * before.place->wrong;
  return spread || !fits_size(limits, after.size);
}

KnownFailure entry_for(const Result& result) {
  const Failure& failure = *result.failure();
  const bool exact = failure.verdict == Verdict::BitExact || failure.verdict == Verdict::Lattice;
  // A second fault can leave the diagnosis of the first as it was, but not its bits.
  const bool bits_repeat =
      result.deterministic && failure.status() == Status::Fail && failure.verdict != Verdict::Property;
  const bool quotes_the_backend = failure.kind != FailureKind::BrokenWorker;
  KnownFailure entry{.backend = result.backend,
                     .tactic = result.tactic,
                     .case_words = result.case_line,
                     .status = failure.status(),
                     .kinds = {failure.kind},
                     .property = failure.property,
                     .stage = failure.stage,
                     .tensor = failure.tensor,
                     .error = quotes_the_backend ? without_addresses(failure.error) : "",
                     .output_hash = bits_repeat ? result.output_hash : ""};
  for (const ErrorPattern& pattern : failure.patterns) entry.patterns.push_back({{pattern.kind}});
  if (failure.known_fault) entry.faults = {failure.known_fault->name};
  limit_to_size(entry, failure.size);
  if (!failure.place) return entry;
  // Without a pattern, only the place tells one fault from another.
  if (result.deterministic || exact || failure.patterns.empty()) {
    limit_to_place(entry, *failure.place);
  } else {
    entry.max_wrong = kMostCountGrowth * failure.place->wrong;
  }
  return entry;
}

KnownFailure entry_for_group(const StoredRun& run, int64_t number) {
  const FailureGroup& group = run.groups.at(number - 1);
  const Result& example = run.results.at(group.example);
  const bool comes_and_goes = group.culprit == Culprit::Intermittent;
  if (group.failures == 1 && !comes_and_goes) return entry_for(example);
  KnownFailure entry{.backend = example.backend,
                     .tactic = example.tactic,
                     .status = example.status(),
                     .stage = "*",
                     .other_patterns = true};
  for (const Condition& condition : group.conditions) {
    if (condition.key != "scheme" && condition.values.size() == 1)
      entry.case_words +=
          (entry.case_words.empty() ? "" : " ") + condition.key + "=" + condition.values.front();
  }
  if (is_about_values(example.failure()->kind)) {
    entry.culprit = group.culprit;
  } else {
    entry.kinds = {example.failure()->kind};
    entry.tensor = example.failure()->tensor;
    entry.error = with_wild_numbers(without_addresses(example.failure()->error));
  }
  // The next run of a race fails other cases, by other amounts.
  if (comes_and_goes) return entry;
  entry.max_failures = group.failures;
  std::set<std::string> schemes;
  double largest_error = 0;
  for (const Result& result : run.results) {
    if (!result.failed() || result.failure()->group != number) continue;
    schemes.insert(result.scheme);
    const ErrorSize& size = result.failure()->size;
    largest_error = std::max(largest_error, size.not_finite ? HUGE_VAL : size.relative.value_or(0));
  }
  entry.schemes.assign(schemes.begin(), schemes.end());
  if (largest_error > 0 && std::isfinite(largest_error)) entry.max_error = kMostErrorGrowth * largest_error;
  return entry;
}

void limit_to_place(KnownFailure& entry, const ErrorPlace& place) {
  const auto span_of = [](const IndexSet& set) {
    return set.count > 0 ? std::optional(Span<int64_t>{set.first, set.last}) : std::nullopt;
  };
  if (place.wrong > 0) entry.max_wrong = place.wrong;
  entry.rows = span_of(place.rows);
  entry.experts = span_of(place.experts);
  entry.columns = span_of(place.columns);
}

Span<double> gains_near(double gain) {
  const double farthest = 1 + kMostErrorGrowth * (gain - 1);
  return {std::min(farthest, 1.0), std::max(farthest, 1.0)};
}

std::string entry_json(const KnownFailure& entry) {
  Json json{{"reason", entry.reason}};
  const auto add_text = [&](const char* key, std::string_view value) {
    if (!value.empty()) json[key] = value;
  };
  const auto add_span = [&](const char* key, const auto& span) {
    if (span) json[key] = {span->low, span->high};
  };
  add_text("backend", entry.backend);
  add_text("tactic", entry.tactic);
  add_text("case", entry.case_words);
  if (!entry.schemes.empty()) json["schemes"] = entry.schemes;
  if (!entry.kinds.empty()) add_text("kind", name_of(entry.kinds.front()));
  if (entry.culprit) add_text("culprit", name_of(*entry.culprit));
  if (entry.property) json["property"] = *entry.property;
  add_text("stage", entry.stage);
  add_text("tensor", entry.tensor);
  add_text("error", entry.error);
  if (!entry.stage.empty() && !entry.other_patterns) {
    Json& patterns = json["patterns"] = Json::array();
    for (const PatternLimit& limit : entry.patterns) patterns.push_back(name_of(limit.kinds.at(0)));
  }
  if (!entry.faults.empty()) add_text("fault", entry.faults.front());
  if (entry.max_failures) json["max_failures"] = *entry.max_failures;
  if (entry.max_wrong) json["max_wrong"] = *entry.max_wrong;
  add_span("rows", entry.rows);
  add_span("experts", entry.experts);
  add_span("columns", entry.columns);
  if (entry.max_error) json["max_error"] = json_number(*entry.max_error, 3);
  if (entry.max_times_bound) json["max_times_bound"] = json_number(*entry.max_times_bound, 3);
  add_span("gain", entry.gain);
  if (entry.within_bound) json["within_bound"] = true;
  add_text("output_hash", entry.output_hash);
  return to_json_text(json);
}

}  // namespace moecheck
