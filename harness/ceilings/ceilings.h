// Where the ceilings of a run's devices come from.
#pragma once

#include "harness/runs/run.h"
#include "reports/hardware/data_sheet.h"

namespace moecheck {

// Enters them in the run's devices, and says which devices have none. Each ceiling is from the first of these
// that has it: the given file, a backend's measurement, the data sheet, a backend's own calls.
void find_ceilings(Run& run, const Hardware& hardware, Device& device);

}  // namespace moecheck
