#pragma once

#include <filesystem>
#include <vector>

#include "harness/exit_code.h"

namespace moecheck {

// Checks the reference against the outputs stored in these files, folders and checkpoints, each by the rule
// that it states, and prints what it finds. A file that cannot be judged is BadInput; the others still run.
ExitCode run_verify(const std::vector<std::filesystem::path>& paths);

}  // namespace moecheck
