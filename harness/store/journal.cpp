#include "harness/store/journal.h"

#include <cerrno>

#include "cases/files/atomic_file.h"
#include "reference/core/error.h"
#include "reports/results_json.h"

namespace moecheck {
namespace {

std::string journal_entry(std::span<const Result> results) {
  std::string lines;
  for (const Result& result : results) lines += result_json(result) + "\n";
  return lines + "\n";
}

}  // namespace

std::filesystem::path journal_beside(const std::filesystem::path& results_file) {
  return std::filesystem::path(results_file).replace_extension(".journal");
}

Journal::Journal(std::filesystem::path path, std::span<const Result> results) : path_(std::move(path)) {
  write_file_atomically(path_, journal_entry(results));
  file_.open(path_, std::ios::app | std::ios::binary);
}

void Journal::append(std::span<const Result> results) {
  if (file_ << journal_entry(results) << std::flush) return;
  const std::string cause = std::generic_category().message(errno);
  refuse("{}: cannot write it: {}", path_.string(), cause);
}

std::vector<Result> read_journal(const std::filesystem::path& path) {
  std::vector<Result> results;
  size_t whole = 0;
  std::ifstream file(path, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    if (line.empty()) {
      whole = results.size();
      continue;
    }
    try {
      results.push_back(parse_result(line));
    } catch (const InputError&) {
      break;
    }
  }
  results.resize(whole);
  return results;
}

}  // namespace moecheck
