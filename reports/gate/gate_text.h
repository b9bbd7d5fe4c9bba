// A gate's report for people.
#pragma once

#include <string>

#include "reports/gate/finding.h"
#include "reports/text.h"

namespace moecheck {

// The findings of one kind. It points into the report.
struct GateSection {
  std::string_view title;
  bool blocks = false;  // its findings keep the gate from passing
  std::vector<const GateFinding*> findings;
};

// Those that have findings, the gravest first.
std::vector<GateSection> sections_of(const GateReport& report);
// "passed", "FAILED", ...
std::string_view outcome_words(const GateReport& report);

// For a terminal. Unless `all`, only the first findings of each kind.
std::string gate_text(const GateReport& report, bool all);
// For a comment on a pull request. Text from the files is only ever in code spans, where it mentions nobody.
std::string gate_markdown(const GateReport& report);

}  // namespace moecheck
