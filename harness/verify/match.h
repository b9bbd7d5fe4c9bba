// The rules by which a vector file says that its outputs must be matched.
#pragma once

#include <optional>
#include <string>

#include "reference/core/params.h"
#include "reference/core/tensor.h"

namespace moecheck {

struct Expectation {
  Params match;       // "rule", and that rule's limits
  Params params;      // the op's: "format" says what codes mean, and "ordered" whether slots matter
  TensorMap outputs;  // with a mask NAME_defined beside any NAME that has one
};

// Refuses an unknown rule, and one that is malformed or would compare nothing.
void check_expectation(const Expectation& expected);

bool expects_refusal(const Expectation& expected);

// Says where `actual` breaks the rule; nothing if it keeps it.
std::optional<std::string> find_mismatch(const Expectation& expected, const TensorMap& actual);

}  // namespace moecheck
