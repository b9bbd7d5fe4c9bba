// The parts of a case line by which reports arrange their points.
#pragma once

#include <optional>
#include <string>

#include "reports/result.h"

namespace moecheck {

// Without the words that nearly every line has, such as "seed=0".
std::string short_case(const std::string& line);

struct CasePlace {
  std::string model;  // a preset's name, or else the op and the sizes
  std::string layer;  // the short line without its batch size
  std::optional<int64_t> tokens;
};
CasePlace place_of_case(const Result& result);

}  // namespace moecheck
