// A night on a Slurm cluster. Its jobs run `moecheck nightly --step`, and do not need this process to stay.
#pragma once

#include <optional>

#include "harness/nightly/night.h"

namespace moecheck {

// Submits the shards and the job that concludes the night, and waits for them.
void run_on_slurm(const Night& night, bool accept);
// Returns nothing if Slurm does not answer.
std::optional<Words> slurm_jobs_of(const Night& night);
void cancel_slurm_jobs(const Night& night);

}  // namespace moecheck
