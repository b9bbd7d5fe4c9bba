#include "reports/console.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <set>
#include <tuple>

#include "reports/cause_text.h"
#include "reports/kernels.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr size_t kLabelWidth = 19;

constexpr size_t kMostReasonsShown = 20;

bool wants_colour() {
  const auto setting = [](const char* name) {
    return std::string_view(std::getenv(name) != nullptr ? std::getenv(name) : "");
  };
  static const bool wanted =
      isatty(STDOUT_FILENO) != 0 && setting("NO_COLOR").empty() && setting("TERM") != "dumb";
  return wanted;
}

// The first `length` characters of the text, in the colour of a status.
std::string painted(const std::string& text, size_t length, Status status) {
  if (!wants_colour()) return text;
  const char* colour = status == Status::Pass ? "32" : is_failure(status) ? "1;31" : "33";
  return fmt::format("\x1b[{}m{}\x1b[0m{}", colour, text.substr(0, length), text.substr(length));
}

std::string with_painted_status(const Result& result, const std::string& text) {
  return painted(plain_text(text), name_of(result.status()).size(), result.status());
}

// Less the rows in which nothing was checked, which the table of reasons covers, and the empty columns.
Table checked_verdicts(const StoredRun& run) {
  StoredRun checked;
  std::set<std::tuple<std::string, std::string, std::string>> rows;
  const auto row_of = [](const Result& r) {
    return std::tuple(r.backend, r.scheme, r.scheme.empty() ? r.op : "");
  };
  for (const Result& result : run.results) {
    if (result.failed() || result.status() == Status::Pass) rows.insert(row_of(result));
  }
  std::ranges::copy_if(run.results, std::back_inserter(checked.results),
                       [&](const Result& r) { return rows.contains(row_of(r)); });
  Table table = verdict_table(checked);
  for (int64_t column = std::ssize(table[0]) - 1; column >= 0; --column) {
    if (std::any_of(table.begin() + 1, table.end(), [&](const auto& row) { return row[column] != "-"; }))
      continue;
    for (std::vector<std::string>& row : table) row.erase(row.begin() + column);
  }
  return table;
}

std::string reasons_text(Table table) {
  if (table.size() <= 1) return "";
  const size_t hidden = table.size() - std::min(table.size(), kMostReasonsShown + 1);
  table.resize(table.size() - hidden);
  return "\n" + text_table(table) +
         (hidden > 0 ? fmt::format("and {} more, which the report has\n", hidden) : "");
}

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
  std::string details = result.implementation.empty() ? "" : result.implementation + ", ";
  details += name_of(passed.verdict);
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
    details +=
        fmt::format(", {}% of roofline", percent_figure(*measurement.floor_us / measurement.median_us));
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

std::string result_line(const Result& result) {
  return with_painted_status(result, heading_of(result) + "\n");
}

std::string result_details(const Result& result) {
  if (!result.failed())
    return plain_text(indented(result.status() == Status::Pass ? pass_details(result) : result.message()));
  std::string text;
  for (const auto& [label, value] : failure_lines(result))
    text += fmt::format("\n  {:{}}{}", label, label.empty() ? 0 : kLabelWidth, indented(value));
  return plain_text(text);
}

std::string result_text(const Result& result) {
  const std::string details = result_details(result);
  return with_painted_status(result,
                             heading_of(result) + (result.failed() ? details : "  (" + details + ")") + "\n");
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

std::string kernels_text(const StoredRun& run) {
  std::string text;
  for (const Table& table : {kernel_table(run), choice_table(run)}) {
    if (table.size() > 1) text += "\n" + text_table(table);
  }
  return plain_text(text);
}

std::string summary_text(const StoredRun& run) {
  std::string text;
  const auto add = [&](const Table& table) { text += table.size() > 1 ? "\n" + text_table(table) : ""; };
  add(checked_verdicts(run));
  text += reasons_text(unchecked_table(run)) + reasons_text(missed_checks_table(run));
  add(ladder_table(run));
  if (std::ranges::any_of(run.results, [](const Result& r) { return !r.implementation.empty(); }))
    text += kernels_text(run);
  text += "\n";
  for (const std::string& remark : remarks(run)) text += plain_text(indented(remark)) + "\n";
  const std::string last = headline(run);
  const bool is_whole = run.complete && run.unmet.empty() && !checked_nothing(run);
  return text +
         painted(last, last.size(),
                 count_failures(run) > 0 ? Status::Fail
                 : is_whole              ? Status::Pass
                                         : Status::Skipped) +
         "\n";
}

}  // namespace moecheck
