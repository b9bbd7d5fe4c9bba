// What separates the cases that fail from those that pass.
#pragma once

#include "cases/generate/case_line.h"
#include "reports/failure_group.h"

namespace moecheck {

struct Separation {
  std::vector<Condition> conditions;
  int64_t passes = 0;  // that meet them all
};

// A few conditions that every failing case meets, and that chance would not make them all meet. Only passing
// cases with the op and the data of a failing one count, since others may be blind to the fault.
Separation separate(std::span<const CaseLine> failing, std::span<const CaseLine> passing);

}  // namespace moecheck
