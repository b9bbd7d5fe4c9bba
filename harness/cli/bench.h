#pragma once

#include "harness/runs/run.h"

namespace moecheck {

ExitCode run_bench(const RunRequest& options, const TimingOptions& timing);

}  // namespace moecheck
