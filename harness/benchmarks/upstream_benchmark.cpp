// Prints which of the injected faults a model of other libraries' tests catches: see docs/figures.md.
#include <fmt/core.h>

#include <algorithm>

#include "harness/tests/support/upstream.h"
#include "reports/text.h"

int main() {
  using namespace moecheck;
  std::vector<const faulty::Fault*> faults;
  for (const faulty::Fault& fault : faulty::all_faults()) faults.push_back(&fault);
  const std::vector<UpstreamFindings> findings = try_upstream_tests(faults);

  std::vector<std::vector<std::string>> rows{{"fault"}};
  rows[0].insert(rows[0].end(), kLibraryNames.names.begin(), kLibraryNames.names.end());
  std::map<std::pair<std::string_view, Reach>, int> totals;
  for (size_t i = 0; i < faults.size(); ++i) {
    rows.push_back({std::string(faults[i]->name)});
    for (size_t library = 0; library < findings[i].size(); ++library) {
      rows.back().push_back(kReachNames.name(findings[i].at(library)));
      if (faults[i]->shipped) ++totals[{kLibraryNames.names.at(library), findings[i].at(library)}];
    }
  }
  fmt::print("{}\nOf the reported faults:\n", text_table(rows));
  for (const auto& [what, count] : totals)
    fmt::print("{}: {} {}\n", what.first, count, kReachNames.name(what.second));
}
