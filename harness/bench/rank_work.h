#pragma once

#include "harness/bench/work.h"

namespace moecheck {

// Of a collective call: the most operations, bytes and link bytes that any one rank has.
Work count_work_of_ranks(const Problem& whole, const TensorMap& outputs);

}  // namespace moecheck
