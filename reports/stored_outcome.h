// An outcome as results.json holds it: its values, and beside them its words, for people and their scripts.
#pragma once

#include <optional>
#include <string>

#include "reports/outcome.h"

namespace moecheck {

// A member is empty where nothing is known.
struct Diagnosis {
  std::string stage;
  std::string extent;
  std::string example;
  std::string pattern;
  std::string known_fault;
  std::string shrunk_case;
  std::string replay;
  std::optional<ErrorMap> error_map;

  bool operator==(const Diagnosis&) const = default;
};

struct StoredOutcome {
  Status status = Status::Skipped;
  std::optional<Verdict> verdict;
  Evidence evidence;
  std::optional<Failure> failure;
  std::string message;
  Diagnosis diagnosis;
  bool opt_in = false;
};

StoredOutcome to_stored(const Outcome& outcome);
// `stored` has a failure if its status is one.
Outcome from_stored(StoredOutcome stored);

}  // namespace moecheck
