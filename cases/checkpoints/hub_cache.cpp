#include "cases/checkpoints/hub_cache.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <vector>

#include "cases/files/find_cases.h"
#include "reference/core/file_error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRepositoryPrefix = "models--";

std::string environment_text(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

// The variables are in huggingface_hub's order of precedence. It too expands a leading tilde.
fs::path hub_cache_folder() {
  const std::string home = environment_text("HOME");
  for (const auto& [variable, below] : {std::pair{"HF_HUB_CACHE", ""},
                                        {"HUGGINGFACE_HUB_CACHE", ""},
                                        {"HF_HOME", "/hub"},
                                        {"XDG_CACHE_HOME", "/huggingface/hub"}}) {
    const std::string value = environment_text(variable);
    if (!value.empty()) return (value.starts_with("~/") ? home + value.substr(1) : value) + below;
  }
  return home + "/.cache/huggingface/hub";
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error))
    paths.push_back(entry->path());
  return paths;
}

// The Hub takes a name in any case of letters, and the cache keeps the one that was typed for the download.
fs::path repository_folder(const fs::path& cache, std::string name) {
  name = std::string(kRepositoryPrefix) + name.replace(name.find('/'), 1, "--");
  const auto same_letter = [](unsigned char a, unsigned char b) {
    return std::tolower(a) == std::tolower(b);
  };
  std::error_code error;
  if (fs::exists(cache / name, error)) return cache / name;
  for (const fs::path& folder : entries_of(cache)) {
    if (std::ranges::equal(folder.filename().native(), name, same_letter)) return folder;
  }
  return cache / name;
}

}  // namespace

bool is_hub_name(const std::string& name) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("-_./").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  return std::ranges::count(name, '/') == 1 && std::ranges::all_of(name, is_allowed) &&
         std::isalnum(static_cast<unsigned char>(name.front())) != 0 && !name.ends_with('/') &&
         !name.ends_with(".json") && !name.ends_with(".safetensors");
}

fs::path cached_snapshot(const std::string& name, std::string_view advice) {
  const fs::path cache = hub_cache_folder();
  const fs::path repository = repository_folder(cache, name);
  fs::path snapshot = current_snapshot(repository);
  if (snapshot == repository) {  // A download of another revision leaves no refs/main.
    const std::vector<fs::path> snapshots = entries_of(repository / "snapshots");
    if (snapshots.size() > 1) {
      refuse_file(name, "the cache has {} revisions of it, and none is main; give one of the folders in {}",
                  snapshots.size(), (repository / "snapshots").native());
    }
    if (!snapshots.empty()) snapshot = snapshots.front();
  }
  if (is_checkpoint_folder(snapshot)) return snapshot;
  // Some quantizations are described beside config.json, so that file alone could give another layer.
  refuse_file(name,
              "there is no such folder, the Hugging Face cache {} has no config.json of such a model, and "
              "moecheck downloads nothing. This gets its configuration without the weights: hf download {} "
              "--include '*.json'{}",
              cache.native(), name, advice);
}

std::optional<std::string> download_command(const fs::path& snapshot) {
  std::error_code error;
  const fs::path folder = fs::canonical(snapshot, error);
  std::string name = folder.parent_path().parent_path().filename().native();
  const size_t slash = name.find("--", kRepositoryPrefix.size());
  if (folder.parent_path().filename() != "snapshots" || !name.starts_with(kRepositoryPrefix) ||
      slash == std::string::npos) {
    return std::nullopt;
  }
  return fmt::format("hf download {} --revision {}",
                     name.replace(slash, 2, "/").substr(kRepositoryPrefix.size()),
                     folder.filename().native());
}

}  // namespace moecheck
