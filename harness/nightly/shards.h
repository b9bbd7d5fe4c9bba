// Running a night's shards, on this machine's devices or as one task of a Slurm array.
#pragma once

#include <optional>

#include "harness/nightly/night.h"

namespace moecheck {

void run_shards_here(const Night& night);
// Slurm gives each task a GPU of its own, as device 0.
void run_shard_as_task(const Night& night, int64_t index);

// Whether a failure is new is for the gate to say, so a run that ends with 1 or 3 has finished too.
inline bool has_finished(int exit_code) { return exit_code == 0 || exit_code == 1 || exit_code == 3; }
std::string shard_name(const std::string& kind, int64_t index);
// Returns nothing if the shard never ended.
std::optional<int> exit_code_of_shard(const Night& night, const std::string& kind, int64_t index);
// Lists the other processes that were on the GPUs when timing began or ended.
Words other_gpu_processes(const Night& night);

}  // namespace moecheck
