// A run as a terminal shows it.
#pragma once

#include <string>

#include "reports/result.h"

namespace moecheck {

// One line, or a block for a failure.
std::string result_text(const Result& result);
// The same without its heading.
std::string result_details(const Result& result);
// The first line of that.
std::string result_line(const Result& result);
// Each group of failures, with one of them in full.
std::string groups_text(const StoredRun& run);
// The matrix of kernels, and the fastest of them.
std::string kernels_text(const StoredRun& run);
std::string summary_text(const StoredRun& run);

}  // namespace moecheck
