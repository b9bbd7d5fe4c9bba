// Where the ceilings of a run's devices come from.
#pragma once

#include "harness/check/session.h"

namespace moecheck {

// Enters them in the run's devices, and says which devices have none.
void find_ceilings(Session& session);

}  // namespace moecheck
