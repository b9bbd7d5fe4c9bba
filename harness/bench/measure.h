// Times a call that has passed its check.
#pragma once

#include "harness/check/examiner.h"

namespace moecheck {

// Adds the measurement to the examination's result, or fails it if the timed call's output is wrong.
void measure(Examiner& examiner, Backend& backend, const Case& test, const Device& device,
             const TimingOptions& options, Examination& examination);

// Times the reference itself. Its check is that one thread gives the same bits on some of the rows.
Result measure_reference(const Case& test, const Profile& profile, const TimingOptions& options);

}  // namespace moecheck
