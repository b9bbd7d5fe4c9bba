// Where a tensor is wrong, in words.
#pragma once

#include <string>
#include <vector>

#include "reports/failure.h"

namespace moecheck {

// "[3,17]"
std::string index_text(const std::vector<int64_t>& index);
// "token 3", "tokens 0,4-7" or "40 tokens from 2 to 97"
std::string set_text(const std::string& noun, const IndexSet& set);
// "16 of 264,192 outputs, in token 128, expert 41, columns 2032-2047"
std::string extent_text(const ErrorPlace& place);
// "at [128,3,2032] expected 0x4140 (12), got 0x0000 (0)"
std::string example_text(const WrongElement& element);
std::string patterns_text(const Failure& failure);

}  // namespace moecheck
