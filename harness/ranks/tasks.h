// moecheck as one of the tasks of torchrun, mpirun or srun.
#pragma once

#include <functional>
#include <optional>

#include "harness/exit_code.h"

namespace moecheck {

class Agents;

// Runs `command`. With `ranks` under a launcher, only the first task does; all serve as its ranks, and all
// return its code. Refuses tasks that do not match `ranks`, or lie on several hosts.
ExitCode run_among_tasks(std::optional<int64_t> ranks, double start_seconds,
                         const std::function<ExitCode()>& command);

// Returns the launcher's tasks, or null if there are none.
Agents* launcher_tasks();

}  // namespace moecheck
