#pragma once

#include <string>

#include "reports/result.h"

namespace moecheck {

// junit.xml: a suite for each backend. A run that checked nothing, or was cut short, holds an error.
std::string junit_xml(const StoredRun& run);

}  // namespace moecheck
