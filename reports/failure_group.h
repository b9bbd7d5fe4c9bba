// The failures of a run that have one cause.
#pragma once

#include "reports/failure.h"

namespace moecheck {

// Something that all cases of a group have in common.
struct Condition {
  enum class Kind : uint8_t { OneOf, Above, AtMost, NoMultipleOf, SeveralBlocks };

  Kind kind = Kind::OneOf;
  std::string key;                  // of a case line; "scheme"; or "routes", for tokens times top_k
  std::vector<std::string> values;  // for OneOf
  int64_t number = 0;               // for the others

  bool operator==(const Condition&) const = default;
};
constexpr auto stored_names(Condition::Kind /*any*/) {
  return name_list("one-of", "above", "at-most", "no-multiple-of", "several-blocks");
}

// Its members have its number in Failure::group.
struct FailureGroup {
  int64_t failures = 0;
  int64_t example = 0;  // an index into the run's results
  Culprit culprit = Culprit::Unknown;
  std::vector<Condition> conditions;
  int64_t passes = 0;                 // of like cases that meet the conditions too
  std::vector<PatternKind> patterns;  // that most members show
  std::optional<Recurrence> recurrence;

  bool operator==(const FailureGroup&) const = default;
};

}  // namespace moecheck
