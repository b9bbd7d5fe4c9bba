// Ceilings for a device that nothing measures: the best that the backend's own calls reach.
#pragma once

#include "harness/runs/run.h"

namespace moecheck {

// A peak for each number type of the run's cases, and a bandwidth, as far as the backend takes such
// calls.
Device own_ceilings(Run& run, BackendUnderTest& tested);

}  // namespace moecheck
