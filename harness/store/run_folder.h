// The folder that --out names.
#pragma once

#include <filesystem>
#include <string_view>

#include "harness/backend/protocol/files.h"
#include "reports/result.h"

namespace moecheck {

class RunFolder {
 public:
  // Makes the folder, and keeps other runs out of it while this object lives. Refuses one that is in use.
  explicit RunFolder(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path results_file() const { return path_ / "results.json"; }

  // Moves an earlier run to earlier/N, and says so.
  void set_earlier_run_aside() const;
  void write_results(const StoredRun& run) const;
  // results.json and all that is made from it. Their journal is then no longer needed.
  void write_reports(const StoredRun& run) const;

  // Where to keep the case of the result with this `order`.
  std::filesystem::path new_failure_file(int64_t order, std::string_view extension) const;
  double failure_bytes() const;
  // Copies what the run in `folder` kept for its result `order`, and makes `result` replay the copy.
  void copy_failure_files(const std::filesystem::path& folder, int64_t order, Result& result) const;

 private:
  std::filesystem::path path_;
  Descriptor lock_;
};

}  // namespace moecheck
