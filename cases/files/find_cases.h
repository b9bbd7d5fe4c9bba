#pragma once

#include <filesystem>
#include <vector>

namespace moecheck {

// Returns the snapshot of the main branch if `path` is a model's folder in the Hugging Face cache, and
// otherwise `path` itself.
std::filesystem::path current_snapshot(const std::filesystem::path& path);

// Whether it is a folder with a config.json.
bool is_checkpoint_folder(const std::filesystem::path& path);

// The .safetensors files and the checkpoint folders in and under a folder, in order of name. A file or a
// checkpoint stands for itself. Links are followed, and hidden entries left out.
std::vector<std::filesystem::path> find_cases(const std::filesystem::path& path);

}  // namespace moecheck
