#pragma once

#include <filesystem>
#include <vector>

namespace moecheck {

// Whether it is a folder with a config.json.
bool is_checkpoint_folder(const std::filesystem::path& path);

// The .safetensors files and the checkpoint folders in and under a folder, in order of name. A file or a
// checkpoint stands for itself. Links are followed, and hidden entries left out.
std::vector<std::filesystem::path> find_cases(const std::filesystem::path& path);

}  // namespace moecheck
