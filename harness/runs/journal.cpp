#include "harness/runs/journal.h"

#include <cerrno>

#include "cases/files/atomic_file.h"
#include "reference/core/error.h"
#include "reports/results_json.h"

namespace moecheck {

std::filesystem::path journal_beside(const std::filesystem::path& results_file) {
  return std::filesystem::path(results_file).replace_extension(".journal");
}

Journal::Journal(std::filesystem::path path, const std::vector<Result>& results) : path_(std::move(path)) {
  std::string lines;
  for (const Result& result : results) lines += result_json(result) + "\n";
  write_file_atomically(path_, lines);
  file_.open(path_, std::ios::app | std::ios::binary);
}

void Journal::append(const Result& result) {
  if (file_ << result_json(result) + "\n" << std::flush) return;
  const std::string cause = std::generic_category().message(errno);
  refuse("{}: cannot write it: {}", path_.string(), cause);
}

std::vector<Result> read_journal(const std::filesystem::path& path) {
  std::vector<Result> results;
  std::ifstream file(path, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    try {
      results.push_back(parse_result(line));
    } catch (const ResultsError&) {
      break;
    }
  }
  return results;
}

}  // namespace moecheck
