// Collects a run's results, shows them as they come, and writes the reports.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cases/case.h"
#include "harness/commands/progress.h"
#include "harness/exit_code.h"
#include "reports/result.h"

namespace moecheck {

struct LogOptions {
  std::string command;                // as typed
  std::filesystem::path out;          // empty: nothing is written
  bool verbose = false;               // a line for every result, however many there are
  std::vector<std::string> required;  // schemes
};

class RunLog {
 public:
  // An earlier run in `out` is moved to a folder inside it.
  explicit RunLog(LogOptions options);

  Run& run() { return run_; }
  // Starts the progress bar.
  void expect(int64_t results);
  // For a run of unknown length, which shows only its failures.
  void expect_many();
  void announce(const std::string& work);
  void add(Result result);
  // A backend that should have run could not start.
  void miss_backend(const std::string& name);

  // Writes the case into the failures folder. Nothing without `out`, or if there is no room for it.
  std::optional<std::filesystem::path> keep_case(const Case& test, const TensorMap& outputs);
  // Writes a suite of this one line there.
  void keep_line(const std::string& line);

  // Prints the summary and writes the reports.
  ExitCode finish();

 private:
  std::filesystem::path next_failure_file(std::string_view extension);
  void write_results() const;
  void note_unmet_requirements();

  LogOptions options_;
  Run run_;
  std::optional<ProgressBar> progress_;
  int64_t expected_ = 0;
  int64_t failure_files_ = 0;
  double failure_bytes_ = 0;
  bool backend_missing_ = false;
  std::chrono::steady_clock::time_point last_saved_ = std::chrono::steady_clock::now();
};

}  // namespace moecheck
