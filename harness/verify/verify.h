#pragma once

#include <filesystem>
#include <vector>

#include "harness/exit_code.h"
#include "harness/verify/vector_op.h"

namespace moecheck {

// Checks the reference against the outputs stored in these files, folders and checkpoints, each by the rule
// that it states, and prints what it finds. A file that cannot be judged is BadInput; the others still run.
// Of ops with one name, the first counts.
ExitCode run_verify(const std::vector<std::filesystem::path>& paths,
                    const std::vector<VectorOp>& ops = vector_ops());

}  // namespace moecheck
