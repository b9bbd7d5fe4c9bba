// A gate's report for people.
#pragma once

#include <string>

#include "reports/gate/finding.h"

namespace moecheck {

// GitHub takes comments of 65,536 characters. This leaves room for a few lines of the user's.
inline constexpr size_t kLongestMarkdown = 60'000;

// For a terminal. Unless `all`, only the first findings of each kind.
std::string gate_text(const GateReport& report, bool all);
// For a comment on a pull request. Text from the files is only ever in code spans, where it mentions nobody.
std::string gate_markdown(const GateReport& report);

}  // namespace moecheck
