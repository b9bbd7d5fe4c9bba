#pragma once

#include "harness/runs/run.h"

namespace moecheck {

ExitCode run_identify(const RunRequest& options);

}  // namespace moecheck
