// Stored runs, as commands name them.
#pragma once

#include <filesystem>

#include "reports/result.h"

namespace moecheck {

// Ten minutes of fuzzing on sixteen devices pass the limit of other text files.
inline constexpr size_t kLargestResultsFile = 500'000'000;

// `path` is a results.json, or the folder that holds one. Refuses anything else, naming the file and the
// cause. A run that was cut short gets the results in its journal too.
StoredRun read_run(const std::filesystem::path& path);

// Refuses a run that read_run() could not read back, and leaves `file` as it was.
void write_run(const std::filesystem::path& file, const StoredRun& run);

}  // namespace moecheck
