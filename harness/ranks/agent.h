// The process that a launcher takes for a rank. It starts that rank's workers, and outlives their crashes.
#pragma once

#include <string>
#include <vector>

#include "harness/exit_code.h"

namespace moecheck {

// The program's first argument when it is started as an agent. The address follows, and the rank
// unless mpirun gives it.
inline constexpr std::string_view kAgentArgument = "--serve-rank";
ExitCode run_agent(const std::vector<std::string>& arguments);

// Obeys the harness at `address` until it is done, and returns the code that it gave.
ExitCode serve_rank(const std::string& address, int64_t rank, double patience_seconds);

}  // namespace moecheck
