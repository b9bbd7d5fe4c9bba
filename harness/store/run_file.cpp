#include "harness/store/run_file.h"

#include "cases/files/atomic_file.h"
#include "harness/store/journal.h"
#include "reference/core/error.h"
#include "reports/results_json.h"
#include "reports/text.h"

namespace moecheck {

StoredRun read_run(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path file = is_directory(path, ignored) ? path / "results.json" : path;
  const std::string text = read_text_file(file, kLargestResultsFile);
  try {
    StoredRun run = parse_results(text);
    if (run.complete) return run;
    // Both hold the run's first results, and either may be the newer.
    if (std::vector<Result> journal = read_journal(journal_beside(file)); journal.size() > run.results.size())
      run.results = std::move(journal);
    return run;
  } catch (const InputError& error) {
    refuse("{} is no results file: {}", file.string(), error.what());
  }
}

void write_run(const std::filesystem::path& file, const StoredRun& run) {
  const std::string text = results_json(run);
  if (text.size() > kLargestResultsFile || has_too_many_values(text)) {
    refuse(
        "{}: {} are more than a results file can hold, {} bytes and {} values. What was stored before can "
        "still be read; divide the work into smaller runs",
        file.string(), counted(std::ssize(run.results), "result"), kLargestResultsFile, kMostResultValues);
  }
  write_file_atomically(file, text);
}

}  // namespace moecheck
