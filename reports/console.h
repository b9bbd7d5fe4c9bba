// A run as a terminal shows it.
#pragma once

#include <string>

#include "reports/result.h"

namespace moecheck {

// One line, or a block for a failure.
std::string result_text(const Result& result);
std::string summary_text(const StoredRun& run);

}  // namespace moecheck
