// Random case lines, over every op, scheme, option and kind of data.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cases/generate/case_line.h"

namespace moecheck {

struct FuzzSpace {
  std::vector<std::string> schemes;  // empty: all, and the ops that have none
  std::string keys;                  // set on every line
  SizeMultiples multiples;           // of a layer
  int64_t ranks = 0;                 // of every line; 0: they are not collective
};

// The `index`th draw from `seed`; the same on every machine. Nothing if its choices do not go together, or it
// would take more than a moment to judge.
std::optional<CaseLine> random_line(const FuzzSpace& space, uint64_t seed, int64_t index);

}  // namespace moecheck
