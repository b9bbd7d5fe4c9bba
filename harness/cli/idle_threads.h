#pragma once

namespace moecheck {

// The harness and a worker on the host take turns, and OpenMP's idle threads would spin through each other's
// turn. The runtime reads its policy before main(), so this starts the program again, unless the user has
// chosen a policy.
void let_idle_threads_sleep(char** argv);

}  // namespace moecheck
