// The runs that a dashboard is made of.
#pragma once

#include <string>
#include <vector>

#include "reports/result.h"

namespace moecheck {

// Each name is a results file, or a folder with runs anywhere below it. A run that is found twice counts
// once. Shards give way to their merged run, or else are joined if they can be of one run only.
std::vector<StoredRun> find_runs(const std::vector<std::string>& names);

}  // namespace moecheck
