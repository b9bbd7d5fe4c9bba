#pragma once

#include <optional>

#include "harness/runs/run.h"

namespace moecheck {

// The run ends at whichever comes first, and after a minute if neither is given.
struct FuzzLimits {
  std::optional<double> seconds;
  std::optional<int64_t> cases;  // for each backend
};

ExitCode run_fuzz(const RunRequest& options, const FuzzLimits& limits);

}  // namespace moecheck
