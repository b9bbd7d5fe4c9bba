// The results of a run under way: a line each, and an empty line after those of one job. So a job is either
// whole or passed over, however the run ends.
#pragma once

#include <filesystem>
#include <fstream>
#include <span>
#include <vector>

#include "reports/result.h"

namespace moecheck {

std::filesystem::path journal_beside(const std::filesystem::path& results_file);

class Journal {
 public:
  // Replaces the file with one that holds `results`.
  Journal(std::filesystem::path path, std::span<const Result> results);

  void append(std::span<const Result> results);

 private:
  std::filesystem::path path_;
  std::ofstream file_;
};

// Up to the first job that is cut off. Nothing if there is no such file.
std::vector<Result> read_journal(const std::filesystem::path& path);

}  // namespace moecheck
