#pragma once

#include "harness/check/examiner.h"

namespace moecheck {

// Adds to a result's failure where it lies, how large it is, and what it looks like.
void diagnose(const Case& test, Examination& examination);
// Adds the injected fault that reproduces the outputs, if it agrees with the failure's culprit.
void name_known_fault(const Case& test, Examination& examination);

}  // namespace moecheck
