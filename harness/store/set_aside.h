#pragma once

#include <filesystem>

namespace moecheck {

// Moves the file, if there is one, to earlier/N-NAME, so that it is neither lost nor taken for this run's.
void set_aside(const std::filesystem::path& file);

}  // namespace moecheck
