#pragma once

#include "harness/check/examiner.h"

namespace moecheck {

// Adds to a result's failure where it lies, how large it is, and what it looks like.
void diagnose(const Case& test, Examination& examination);

}  // namespace moecheck
