#pragma once

#include "harness/nightly/night.h"

namespace moecheck {

// Counts the GPUs that this process may use. Returns at least 1.
int64_t count_gpus();
// The ids of the processes that compute on the first so many. Only NVIDIA's driver is asked.
Words processes_on_gpus(int64_t count);

}  // namespace moecheck
