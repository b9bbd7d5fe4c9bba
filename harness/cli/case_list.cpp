#include "harness/cli/case_list.h"

#include <fmt/core.h>

#include "cases/files/json.h"
#include "reference/core/error.h"
#include "reports/text.h"

namespace moecheck {
namespace {

Json suite_of(const SelectedCases& selected) {
  Json::array_t groups;
  const SelectedCase* previous = nullptr;
  for (const SelectedCase& each : selected.cases) {
    if (!each.line) refuse("a suite holds only case lines, and {} is none", each.arguments.front());
    if (previous == nullptr || previous->group != each.group || previous->properties != each.properties)
      groups.push_back(json_of({{"name", each.group.empty() ? "cases" : each.group},
                                {"properties", kPropertiesNames.name(each.properties)}}));
    if (each.follows_previous) groups.back()["sequence"] = true;
    groups.back()["cases"].push_back(to_string(*each.line));
    previous = &each;
  }
  Json suite = json_of({{"format", int64_t{1}}, {"name", selected.suite.empty() ? "cases" : selected.suite}});
  suite["groups"] = std::move(groups);
  return suite;
}

}  // namespace

ExitCode list_cases(const Selection& selection, Purpose purpose, bool as_suite) {
  const SelectedCases selected = select_cases(selection, purpose);
  if (as_suite) {
    fmt::print("{}\n", to_json_text(suite_of(selected)));
  } else {
    for (const SelectedCase& each : selected.cases)
      fmt::print("{}\n", plain_text(each.line ? to_string(*each.line) : each.loaded->line));
  }
  return selected.cases.empty() ? ExitCode::NothingChecked : ExitCode::Passed;
}

}  // namespace moecheck
