// Failures that someone has looked at, and is content to keep for now.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reports/result.h"

namespace moecheck {

// A kernel whose bits vary gives an error of another size each time, so a failure has grown only past these.
inline constexpr double kMostErrorGrowth = 1.5;
inline constexpr int64_t kMostCountGrowth = 2;

template <typename Number>
struct Span {
  Number low{};
  Number high{};
};

// Fits a pattern of one of these kinds, among whose numbers these are, in this order.
struct PatternLimit {
  std::vector<PatternKind> kinds;
  std::vector<int64_t> numbers;
};

// In each text but the reason, '*' stands for any characters. What is empty or absent fits all, but for the
// stage, which then fits only a failure that has none.
struct KnownFailure {
  std::string reason;

  // Where.
  std::string backend;
  std::string tactic;
  std::string device;
  std::string case_words;  // each must be a word of the case's line
  std::vector<std::string> schemes;

  // How.
  Status status = Status::Fail;
  std::vector<FailureKind> kinds;
  std::optional<Culprit> culprit;
  std::optional<Verdict> verdict;
  std::optional<std::string> property;
  std::string stage;
  std::string tensor;
  std::string error;
  std::string output;
  std::vector<PatternLimit> patterns;
  bool other_patterns = false;  // the failure may show more than those
  std::vector<std::string> faults;
  std::string output_hash;

  // How much.
  std::optional<int64_t> max_failures;  // in one run
  std::optional<int64_t> max_wrong;
  std::optional<Span<int64_t>> rows;
  std::optional<Span<int64_t>> experts;
  std::optional<Span<int64_t>> columns;
  std::optional<double> max_error;
  std::optional<double> max_times_bound;
  std::optional<Span<double>> gain;
  bool within_bound = false;
};

// Whether the result is a failure that the entry's "how" and "how much" describe.
bool fails_as_described(const KnownFailure& entry, const Result& result);
// If not, the entry would hide any fault.
bool describes_a_fault(const KnownFailure& entry);
// Whether `after`'s error is larger than that of `before` can be when it comes again.
bool has_grown(const Failure& before, const Failure& after);

// An entry for just this failure, less what may differ when it comes again. It has no reason yet.
KnownFailure entry_for(const Result& result);
// One for all failures in the run's group of that number.
KnownFailure entry_for_group(const StoredRun& run, int64_t number);
void limit_to_place(KnownFailure& entry, const ErrorPlace& place);
Span<double> gains_near(double gain);

// Of an entry that one of those two gave: on one line, as in the file.
std::string entry_json(const KnownFailure& entry);

}  // namespace moecheck
