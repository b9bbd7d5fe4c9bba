#pragma once

#include "harness/check/examiner.h"

namespace moecheck {

// Gives a failed result its diagnosis, and takes out of its message what that repeats.
void diagnose(const Case& test, Examination& examination);

}  // namespace moecheck
