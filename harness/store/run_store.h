// A run under way, on disk: whatever stops it, what has finished can be read, and resumed.
#pragma once

#include <chrono>
#include <optional>

#include "harness/store/interruption.h"
#include "harness/store/journal.h"
#include "harness/store/run_folder.h"

namespace moecheck {

class RunStore {
 public:
  // With `resume`, refuses a run in the folder that was asked for something else than `run`, and leaves it
  // be.
  RunStore(const std::filesystem::path& folder, const StoredRun& run, bool resume);

  const RunFolder& folder() const { return folder_; }

  // Starts storing a run that has its backends. If it resumes another, it gets that one's results, in order.
  void begin(StoredRun& run);
  // Saves the run's last `count` results, all or none.
  void save_newest(const StoredRun& run, size_t count);
  void save_header_next() { next_save_ = Clock::time_point::min(); }
  void finish(const StoredRun& run);

 private:
  using Clock = std::chrono::steady_clock;

  void take_over(StoredRun& run, StoredRun earlier) const;
  void report_interruption() const;
  [[noreturn]] void refuse_resuming(const std::string& reason) const;

  RunFolder folder_;
  std::optional<StoredRun> earlier_;
  std::optional<Journal> journal_;
  Clock::time_point next_save_ = Clock::time_point::min();
  std::optional<Interruption> interruption_;
};

}  // namespace moecheck
