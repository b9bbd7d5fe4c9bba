#include "reports/junit.h"

#include <fmt/core.h>

#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

struct TestSuite {
  int64_t tests = 0;
  int64_t failures = 0;
  int64_t errors = 0;
  int64_t skipped = 0;
  std::string cases;

  void add(const Result& result);
  std::string xml(const std::string& name) const {
    return fmt::format(
        "<testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"{}\" skipped=\"{}\">\n{}</testsuite>\n",
        escape_markup(name), tests, failures, errors, skipped, cases);
  }
};

void TestSuite::add(const Result& result) {
  ++tests;
  const std::string message = escape_markup(result.message());
  std::string body;
  if (result.failed()) {
    const bool wrong = result.status() == Status::Fail;
    ++(wrong ? failures : errors);
    std::string details;
    for (const auto& [label, text] : failure_lines(result))
      details += fmt::format("{}{}{}\n", label, label.empty() ? "" : ": ", text);
    body = fmt::format("<{0} type=\"{1}\" message=\"{2}\">{3}</{0}>", wrong ? "failure" : "error",
                       name_of(result.status()), message, escape_markup(details));
  } else if (result.status() != Status::Pass) {
    ++skipped;
    body = fmt::format("<skipped message=\"{}: {}\"/>", name_of(result.status()), message);
  }
  cases += fmt::format("<testcase classname=\"{}\" name=\"{}\">{}</testcase>\n",
                       escape_markup(subject_of(result)), escape_markup(result.case_line), body);
}

}  // namespace

std::string junit_xml(const StoredRun& run) {
  std::map<std::string, TestSuite> suites;
  for (const Result& result : run.results)
    suites[fmt::format("{} on {}", result.backend, result.device)].add(result);
  const auto add_error = [&](const char* name, const std::string& message) {
    suites["moecheck"].add(
        {.case_line = name, .backend = "moecheck", .outcome = quoting(FailureKind::Error, message)});
  };
  if (!run.complete) add_error("the run is complete", "it was cut short");
  for (const Unmet& unmet : run.unmet) add_error("what was asked for ran", unmet_text(unmet));
  if (checked_nothing(run)) add_error("something was checked", headline(run));
  std::string xml = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"moecheck\">\n";
  for (const auto& [name, suite] : suites) xml += suite.xml(name);
  return xml + "</testsuites>\n";
}

}  // namespace moecheck
