#pragma once

#include <filesystem>
#include <string>

namespace moecheck {

// Of a file, or of the sources and libraries in and below a folder. Empty if it cannot be read.
std::string code_hash(const std::filesystem::path& path);

}  // namespace moecheck
