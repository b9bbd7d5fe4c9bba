#include "harness/store/baseline_file.h"

#include "cases/files/atomic_file.h"
#include "harness/store/run_file.h"
#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

fs::path keep_a_copy(const fs::path& file) {
  const fs::path earlier = file.parent_path() / "earlier";
  fs::create_directories(earlier);
  int number = 1;
  while (!fs::create_directory(earlier / std::to_string(number))) ++number;
  fs::path copy = earlier / std::to_string(number) / file.filename();
  write_file_atomically(copy, read_text_file(file, kLargestResultsFile));
  return copy;
}

}  // namespace

fs::path results_file_of(const fs::path& path) {
  std::error_code ignored;
  const bool is_folder =
      exists(path, ignored) ? is_directory(path, ignored) : !same_name(path.extension().native(), ".json");
  return is_folder ? path / "results.json" : path;
}

std::optional<fs::path> replace_baseline(const fs::path& file, const StoredRun& run) {
  try {
    if (file.has_parent_path()) fs::create_directories(file.parent_path());
    std::optional<fs::path> kept = exists(file) ? std::optional(keep_a_copy(file)) : std::nullopt;
    write_run(file, run);
    return kept;
  } catch (const fs::filesystem_error& error) {
    refuse("cannot write the baseline {}: {}", file.string(), error.code().message());
  }
}

}  // namespace moecheck
