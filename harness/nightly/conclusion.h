#pragma once

#include "harness/nightly/night.h"

namespace moecheck {

// Merges the shards, gates each run, updates the dashboard and writes the summary.
void conclude_night(const Night& night, bool accept);

}  // namespace moecheck
