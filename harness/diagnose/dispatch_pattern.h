// The marks that a wrong dispatch or combine leaves on a rank's rows.
#pragma once

#include "harness/check/examiner.h"

namespace moecheck {

// `examination` is of the whole case. Empty if no such mark shows.
std::optional<ErrorPattern> dispatch_pattern(const Case& whole, const Examination& examination, int64_t rank);

}  // namespace moecheck
