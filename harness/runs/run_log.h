// Collects a run's results, shows and journals them as they come, and writes the reports.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cases/case.h"
#include "harness/exit_code.h"
#include "harness/progress.h"
#include "harness/runs/across_cases.h"
#include "harness/runs/shard.h"
#include "reports/result.h"

namespace moecheck {

class RunStore;

struct LogOptions {
  std::vector<std::string> words;  // of the command, as typed
  std::string label;
  std::filesystem::path out;  // empty: nothing is written
  bool resume = false;
  Shard shard;
  bool keep_data = false;             // failure files may hold the user's own weights and activations
  bool verbose = false;               // a line for every result, however many there are
  std::vector<std::string> required;  // schemes
};

class RunLog {
 public:
  // `request` is a run's header, less what the options and this process tell. An earlier run in `out` is
  // moved to a folder inside it, unless it is to be resumed.
  explicit RunLog(const LogOptions& options, StoredRun request = {});
  ~RunLog();

  StoredRun& run() { return run_; }
  const StoredRun& run() const { return run_; }
  // Call one of the two once the backends are entered: a resumed run gets its results here. The first starts
  // the progress bar; the second is for a run of unknown length, which shows only its failures.
  void expect(int64_t results);
  void expect_many() { begin(); }
  // The other shards have all the work, so to check nothing is no fault of this one.
  void excuse_idleness() { idle_ = true; }
  // The run ends before its last job, and can be resumed.
  void cut_short() { is_cut_short_ = true; }
  // The result with this `order` from before the run was resumed, or null.
  const Result* earlier_result(int64_t order) const;

  void announce(const std::string& work);
  // Prints text of the command's own, clear of the progress bar.
  void show(const std::string& text);
  void add(Result result) { add(std::vector{std::move(result)}); }
  // The results of one job, which share their `order`.
  void add(std::vector<Result> results);
  // A backend that should have run could not start.
  void miss_backend(const std::string& name) { add_unmet({UnmetKind::NotStarted, name}); }
  void add_unmet(const Unmet& unmet);
  // Has the next result saved together with a run's header that has changed.
  void touch_header();

  // Writes the case of the result with this `order` into the failures folder. Nothing without `out`, or if
  // there is no room for it.
  std::optional<std::filesystem::path> keep_case(int64_t order, const Case& test, const TensorMap& outputs,
                                                 const Params& judged);
  // Writes a suite of this one line there.
  void keep_line(int64_t order, const std::string& line);
  // Writes a command there, for a case that stays in the user's own files.
  void keep_command(int64_t order, const std::string& command);

  // Prints the summary and writes the reports.
  ExitCode finish();

 private:
  void begin();

  bool verbose_;
  bool shows_each_failure_;  // in full, as it comes. Otherwise one of each group is shown at the end
  StoredRun run_;
  std::unique_ptr<RunStore> store_;  // null without `out`
  size_t earlier_results_ = 0;       // the first of run_.results, in order
  OneQuantizerRule one_quantizer_;
  std::optional<ProgressBar> progress_;
  double failure_bytes_ = 0;
  bool idle_ = false;
  bool is_cut_short_ = false;
};

}  // namespace moecheck
