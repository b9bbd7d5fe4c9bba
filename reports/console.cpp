#include "reports/console.h"

#include <fmt/core.h>

#include <algorithm>

#include "reports/cause_text.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr size_t kLabelWidth = 19;

std::string upper_case(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(),
                         [](char c) { return c >= 'a' && c <= 'z' ? c - 'a' + 'A' : c; });
  return result;
}

// So that a backend's message cannot pass for a line of ours.
std::string indented(const std::string& text) {
  std::string result;
  for (const char c : text)
    result += c == '\n' ? "\n" + std::string(kLabelWidth + 2, ' ') : std::string(1, c);
  return result;
}

std::string pass_details(const Result& result) {
  const Passed& passed = *result.outcome.passed();
  const Evidence& evidence = passed.evidence;
  std::string details(name_of(passed.verdict));
  if (evidence.bound_width) details += fmt::format(" to {:.1f}%", 100 * *evidence.bound_width);
  if (result.identified && !result.identified->profile.empty()) {
    const std::optional<double> before = result.identified->bound_before;
    if (evidence.bound_width && before) details += fmt::format(", down from {:.1f}%", 100 * *before);
    details += ", by " + result.profile;
  }
  if (evidence.rows < result.rows)
    details += fmt::format(", {} of {}", with_commas(evidence.rows), counted(result.rows, "row"));
  for (const MissedCheck& missed : result.missed_checks)
    details += (&missed == result.missed_checks.data() ? ", without " : " or ") + missed.check;
  if (!result.measurement) return details;
  const Measurement& measurement = *result.measurement;
  details += fmt::format(", {:.1f} µs", measurement.median_us);
  if (measurement.floor_us)
    details += fmt::format(", {:.0f}% of the floor", 100 * *measurement.floor_us / measurement.median_us);
  if (measurement.throttled) details += ", throttled";
  for (const StageTime& time : measurement.stages) {
    details += fmt::format("{} {} {:.1f}", &time == measurement.stages.data() ? ";" : ",", time.stage,
                           time.median_us);
  }
  return details;
}

std::string heading_of(const Result& result) {
  const std::string_view status = name_of(result.status());
  return indented(fmt::format("{}  {}  {}", result.failed() ? upper_case(status) : status, subject_of(result),
                              result.case_line));
}

// The group's example, less the patterns that the others do not share.
Result example_of(const StoredRun& run, const FailureGroup& group) {
  Result example = run.results.at(group.example);
  Failure& failure = *example.outcome.failure();
  std::erase_if(failure.patterns, [&](const ErrorPattern& pattern) {
    return std::ranges::count(group.patterns, pattern.kind) == 0;
  });
  if (failure.stored_words &&
      failure.patterns.size() != run.results.at(group.example).failure()->patterns.size())
    failure.stored_words->pattern.clear();
  if (group.recurrence) failure.recurrence = group.recurrence;
  failure.culprit = group.culprit;
  return example;
}

}  // namespace

std::string result_line(const Result& result) { return plain_text(heading_of(result) + "\n"); }

std::string result_text(const Result& result) {
  std::string text = heading_of(result);
  if (!result.failed()) {
    return plain_text(
        fmt::format("{}  ({})\n", text,
                    indented(result.status() == Status::Pass ? pass_details(result) : result.message())));
  }
  for (const auto& [label, value] : failure_lines(result)) {
    text += fmt::format("\n  {:{}}{}", label, label.empty() ? 0 : kLabelWidth, indented(value));
  }
  return plain_text(text + "\n");
}

std::string groups_text(const StoredRun& run) {
  std::string text;
  for (size_t i = 0; i < run.groups.size(); ++i) {
    const FailureGroup& group = run.groups[i];
    const std::string conditions = conditions_text(group);
    text += plain_text(fmt::format(
        "\nGroup {} of {}: {}{}{}\n", i + 1, run.groups.size(), counted(group.failures, "failure"),
        conditions.empty() ? "" : ", " + conditions, group.failures > 1 ? ". For example:" : ""));
    text += result_text(example_of(run, group));
  }
  return text;
}

std::string summary_text(const StoredRun& run) {
  std::string text;
  for (const Table& table :
       {verdict_table(run), unchecked_table(run), missed_checks_table(run), ladder_table(run)}) {
    if (table.size() > 1) text += "\n" + text_table(table);
  }
  text += "\n";
  for (const std::string& remark : remarks(run)) text += plain_text(indented(remark)) + "\n";
  return text + headline(run) + "\n";
}

}  // namespace moecheck
