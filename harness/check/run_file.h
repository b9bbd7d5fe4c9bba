// Stored runs, as commands name them.
#pragma once

#include <filesystem>

#include "reports/result.h"

namespace moecheck {

// `path` is a results.json, or the folder that holds one. Refuses anything else, naming the file and the
// cause.
Run read_run(const std::filesystem::path& path);

}  // namespace moecheck
