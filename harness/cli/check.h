#pragma once

#include "harness/runs/run.h"

namespace moecheck {

ExitCode run_check(const RunRequest& options, Properties properties);

}  // namespace moecheck
