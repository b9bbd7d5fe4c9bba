#pragma once

#include "harness/check/examiner.h"

namespace moecheck {

// Where a failed case went wrong.
Diagnosis diagnose(const Case& test, const Examination& examination);

}  // namespace moecheck
