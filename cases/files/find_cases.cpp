#include "cases/files/find_cases.h"

#include <set>

#include "cases/files/atomic_file.h"
#include "reference/core/file_error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

void collect(const fs::path& given, std::set<fs::path>& visited, std::vector<fs::path>& found) {
  const fs::path path = current_snapshot(given);
  std::error_code error;
  if (!fs::is_directory(path, error) || is_checkpoint_folder(path)) {
    found.push_back(path);
    return;
  }
  if (!visited.insert(fs::canonical(path, error)).second) return;  // links can make loops
  std::set<fs::path> entries;
  for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    entries.insert(entry->path());
  }
  if (error) refuse_file(path.native(), "cannot list it: {}", error.message());
  for (const fs::path& entry : entries) {
    if (entry.filename().native().starts_with('.')) continue;
    if (same_name(entry.extension().native(), ".safetensors") || fs::is_directory(entry, error)) {
      collect(entry, visited, found);
    }
  }
}

}  // namespace

fs::path current_snapshot(const fs::path& path) {
  std::error_code error;
  const fs::path reference = path / "refs" / "main";
  if (!fs::is_regular_file(reference, error) || !fs::is_directory(path / "snapshots", error)) return path;
  const std::vector<std::string> lines = split_list(read_text_file(reference), '\n');
  for (fs::directory_iterator entry(path / "snapshots", error), end; entry != end; entry.increment(error)) {
    if (lines == std::vector{entry->path().filename().native()}) return entry->path();
  }
  refuse_file(reference.native(), "the snapshot that it names is missing; download the model again");
}

bool is_checkpoint_folder(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path / "config.json", error));
}

std::vector<fs::path> find_cases(const fs::path& path) {
  std::set<fs::path> visited;
  std::vector<fs::path> found;
  collect(path, visited, found);
  return found;
}

}  // namespace moecheck
