#pragma once

#include "harness/exit_code.h"
#include "harness/runs/selection.h"

namespace moecheck {

// Prints the chosen cases, one on a line, or as a suite that has them in the same groups.
ExitCode list_cases(const Selection& selection, Purpose purpose, bool as_suite);

}  // namespace moecheck
