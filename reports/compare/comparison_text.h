// A comparison for people.
#pragma once

#include <string>

#include "reports/compare/comparison.h"

namespace moecheck {

// What it comes to on one device, in our own words and numbers only.
std::string conclusion_of(const DeviceComparison& device);

// For a terminal. Unless `all`, long lists are cut short.
std::string comparison_text(const TwoWayComparison& comparison, bool all);
// It fits a comment on a pull request. Text from the files is only ever in code spans.
std::string comparison_markdown(const TwoWayComparison& comparison);

}  // namespace moecheck
