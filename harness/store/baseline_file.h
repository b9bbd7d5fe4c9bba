// Where a gate's baseline is kept.
#pragma once

#include <filesystem>
#include <optional>

#include "reports/result.h"

namespace moecheck {

// `path` itself, or the results.json in it. One that does not exist yet is a folder, unless it ends in
// ".json".
std::filesystem::path results_file_of(const std::filesystem::path& path);

// Readers see the old baseline or the new. Returns where the old one is kept, if there was one.
std::optional<std::filesystem::path> replace_baseline(const std::filesystem::path& file,
                                                      const StoredRun& run);

}  // namespace moecheck
