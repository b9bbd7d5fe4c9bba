// Whether a failure comes and goes, and how often.
#pragma once

#include "harness/check/examiner.h"

namespace moecheck {

// Repeats the call that failed. `wrong` is 0 if every repeat was right. Nothing if they all failed, or if the
// failure is not about values.
std::optional<Recurrence> measure_recurrence(Examiner& examiner, Backend& backend, const Case& test,
                                             const Examination& failed);

}  // namespace moecheck
