#pragma once

#include "harness/bench/work.h"

namespace moecheck {

// Returns the most operations, bytes and link bytes that any one rank has in a collective call.
Work count_work_of_ranks(const Problem& whole, const TensorMap& outputs);

}  // namespace moecheck
