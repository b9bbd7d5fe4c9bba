#include "harness/check/run_file.h"

#include "cases/files/atomic_file.h"
#include "reference/core/error.h"
#include "reports/results_json.h"

namespace moecheck {

Run read_run(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path file = is_directory(path, ignored) ? path / "results.json" : path;
  try {
    return parse_results(read_text_file(file));
  } catch (const ResultsError& error) {
    refuse("{} is no results file: {}", file.string(), error.what());
  }
}

}  // namespace moecheck
