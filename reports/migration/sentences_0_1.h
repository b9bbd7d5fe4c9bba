// Release 0.1.0 stored a failure as sentences. These functions read them into values, once, when a results
// file or a known-failures file is loaded. They hold that release's wording, whatever today's is.
//
// In a known-failures file, '*' in a text stands for any characters, and what it hides stays unknown.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reports/failure.h"

namespace moecheck {

struct MessageFacts {
  std::vector<FailureKind> kinds;       // that it may be; none if the words are the backend's own
  std::optional<std::string> property;  // empty for the first call
  std::optional<Verdict> verdict;
  CallKind call = CallKind::First;
  std::optional<int64_t> rank;
  std::string tensor;
  std::string error;  // a signal or an exit code
  ErrorSize size;
  std::string rest;  // after the property, the call and the rank
};
MessageFacts read_message_0_1(Status status, std::string_view text, bool has_wildcards);
// Whether a message of that release could hold this text outside the backend's own words.
bool is_wording_of_0_1(std::string_view text);

struct PatternFacts {
  std::vector<PatternKind> kinds;  // that it may be
  std::vector<int64_t> numbers;
  std::optional<double> gain;
};
std::vector<PatternFacts> read_patterns_0_1(std::string_view text, const std::string& stage);

// A count that is unknown is 0.
ErrorPlace read_extent_0_1(std::string_view text);

std::vector<std::string_view> split_at(std::string_view text, std::string_view separator);
// The whole numbers in a text. `grouped` ones have commas between their thousands.
std::vector<int64_t> integers_in(std::string_view text, bool grouped = false);

}  // namespace moecheck
