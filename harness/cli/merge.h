#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "harness/exit_code.h"

namespace moecheck {

// Without `out`, it only prints the summary.
ExitCode run_merge(const std::vector<std::string>& shards, const std::filesystem::path& out);

}  // namespace moecheck
