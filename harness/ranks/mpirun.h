// Starting ranks on this host under Open MPI.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace moecheck {

// Open MPI's, on the PATH.
std::optional<std::filesystem::path> find_mpirun();

// Runs `program` on each rank. Open MPI keeps its files in `folder`, and mpirun alone loads `preload`.
std::vector<std::string> mpirun_command(const std::filesystem::path& mpirun, int64_t ranks,
                                        const std::filesystem::path& folder, const std::string& preload,
                                        const std::vector<std::string>& program);

// Counts the cores that this process may run on.
int64_t usable_cores();

}  // namespace moecheck
