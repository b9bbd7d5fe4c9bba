#pragma once

#include "harness/backend/frame.h"
#include "harness/backend/worker.h"

namespace moecheck {

// Samples the call that `worker` has set up for "begin_timing", whose reply was `setup`. Fills in all of
// `timing` but its outputs and checks. Throws CallFailed, or InputError if a reply is wrong.
void sample_call(Worker& worker, const Frame& frame, const Mapping& file, const Params& setup,
                 const TimingOptions& options, Timing& timing);

}  // namespace moecheck
