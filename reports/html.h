#pragma once

#include <string>

#include "reports/result.h"

namespace moecheck {

// report.html: one file, which opens offline.
std::string report_html(const Run& run);

}  // namespace moecheck
